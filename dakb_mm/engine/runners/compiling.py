"""Compiles a model's modules in place, which keeps parameter names and serves both stages.

mmengine would compile the whole training step, which fails under mixed precision.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._functorch import config as autograd_config

from ...models.contract import Classifier, list_necks

# Compiling saves about 0.1 ms an image on an H100, so this many repay 15 s of it.
MIN_IMAGES_TO_COMPILE = 150_000
# By default the backward pass would run under the forward's autocast, Gram matrix included, and
# would be compiled only when it is first run. Older versions of torch lack these settings.
_REQUIRED_SETTINGS = {"backward_pass_autocast": "off", "force_non_lazy_backward_lowering": True}
_SUPPORTED_SETTINGS = {
    name: value for name, value in _REQUIRED_SETTINGS.items() if hasattr(autograd_config, name)
}
# Stage 1 calls pre_logits alone, and a head's forward calls it too.
_NECK_AND_HEAD = (("neck", "forward"), ("head", "pre_logits"))


def should_compile(model: Classifier, device: torch.device, image_count: int) -> bool:
    """Return whether compiling the neck and the head saves time over ``image_count`` images."""
    modules = (*list_necks(model), getattr(model, "head", None))
    is_beneficial = any(getattr(module, "gains_from_compiling", False) for module in modules)
    is_supported = device.type == "cuda" and _SUPPORTED_SETTINGS == _REQUIRED_SETTINGS
    return is_beneficial and is_supported and image_count >= MIN_IMAGES_TO_COMPILE


def compile_model(model: Classifier, options: dict) -> None:
    """Compile every module for every input, with these options for ``torch.compile``."""
    methods = (("backbone", "forward"), *_NECK_AND_HEAD)
    _wrap_methods(model, methods, lambda function: _compile_function(function, options))


def compile_neck_and_head(
    model: Classifier, batch_size: int, on_failure: Callable[[Exception], None] | None = None
) -> None:
    """Compile for training batches of this size alone, so that it happens once.

    With ``on_failure``, a failure to compile is reported to it, and the model runs uncompiled.
    """
    has_failed = False

    def compile_for_full_batches(function: Callable) -> Callable:
        compiled = _compile_function(function, {})

        def run(feats: tuple[torch.Tensor, ...]) -> Any:
            nonlocal has_failed
            if not has_failed and torch.is_grad_enabled() and len(feats[-1]) == batch_size:
                try:
                    return compiled(feats)
                except Exception as error:  # Triton finds a missing tool only at the first call.
                    if on_failure is None or isinstance(error, torch.OutOfMemoryError):
                        raise
                    has_failed = True
                    on_failure(error)
            return function(feats)

        return run

    _wrap_methods(model, _NECK_AND_HEAD, compile_for_full_batches)


def _compile_function(function: Callable, options: dict) -> Callable:
    compiled = torch.compile(function, **options)

    def run(*args: Any, **kwargs: Any) -> Any:
        with autograd_config.patch(_SUPPORTED_SETTINGS):
            return compiled(*args, **kwargs)

    return run


def _wrap_methods(model: Classifier, methods: tuple, wrap: Callable[[Callable], Callable]) -> None:
    for module_name, method in methods:
        module = getattr(model, module_name, None)
        function = getattr(module, method, None)
        if function:
            setattr(module, method, wrap(function))
