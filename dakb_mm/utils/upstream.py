"""Every patch and workaround for an upstream library, with its reason and the affected version.

Importing the package applies only the patches that a documented use of MMPretrain's own entry
points needs. The other functions here are called where they are needed, and patch nothing.
"""

import argparse
import functools
import inspect
import logging
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import Any

import mmpretrain
import numpy as np
import timm
import torch
from mmengine.config import Config, ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.optim.scheduler.param_scheduler import OneCycleParamScheduler
from mmengine.runner import Runner
from mmpretrain.registry import DATASETS, HOOKS, LOOPS, RUNNERS
from mmpretrain.utils import dependency

# What mmengine's own checkpoints fetch with getattr.
_PICKLED_METHODS = {
    HistoryBuffer: ("min", "max", "current", "mean"),
    OneCycleParamScheduler: ("_annealing_cos", "_annealing_linear"),
}


def suppress_import_warnings() -> None:
    """Ignore two warnings of the MM packages that do not apply to this package."""
    # mmcv-lite 2.2 asks for the full build, for an operator that classification never uses.
    warnings.filterwarnings("ignore", "Fail to import ``MultiScaleDeformableAttention``")
    # mmengine 0.10.7 imports pkg_resources, which our setuptools pin keeps available.
    warnings.filterwarnings("ignore", "pkg_resources is deprecated")


def disable_broken_multimodal_models() -> None:
    """Make MMPretrain 1.2 skip its multimodal models if transformers lacks a name that they need.

    It imports them whenever transformers and pycocotools are installed, and with transformers 5
    that makes ``import mmpretrain.models`` fail. This must run before that import.
    """
    if not dependency.WITH_MULTIMODAL:
        return
    try:
        from transformers.modeling_utils import (  # noqa: F401
            apply_chunking_to_forward,
            find_pruneable_heads_and_indices,
            prune_linear_layer,
        )
    except (ImportError, RuntimeError):  # transformers 4 wraps an ImportError in a RuntimeError.
        dependency.WITH_MULTIMODAL = False


def register_safe_globals() -> None:
    """Allow the plain containers that mmengine 0.10.7 pickles, and that torch >= 2.6 refuses."""
    rebuilders = {"_reconstruct": np.empty(0).__reduce__()[0], "scalar": np.int8().__reduce__()[0]}
    allowed: list[Any] = [*_PICKLED_METHODS, ConfigDict, argparse.Namespace]
    allowed += [(_get_allowed_method, "builtins.getattr")]
    allowed += [np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"}]
    # NumPy 2 renamed the module, and a checkpoint may come from either version.
    allowed += [
        (rebuilder, f"numpy.{core}.multiarray.{name}")
        for name, rebuilder in rebuilders.items()
        for core in ("core", "_core")
    ]
    torch.serialization.add_safe_globals(allowed)


def _get_allowed_method(owner: Any, name: str) -> Any:
    """Replace ``getattr``, through which a pickle could reach any function."""
    is_allowed = isinstance(owner, type) and name in _PICKLED_METHODS.get(owner, ())
    # If another project has allowed getattr itself, torch may still call this replacement.
    if is_allowed or getattr in torch.serialization.get_safe_globals():
        return getattr(owner, name)
    raise pickle.UnpicklingError("GLOBAL getattr is allowed only for mmengine's own methods")


@contextmanager
def force_weights_only_loading() -> Iterator[None]:
    """Set torch's switch for ``weights_only``, without which mmengine 0.10.7 loads a URL.

    A user who has set ``TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD`` trusts all files, and keeps that.
    """
    name = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
    opt_out = os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "")
    previous = os.environ.get(name)
    if opt_out.lower() not in ("1", "y", "yes", "true"):
        os.environ[name] = "1"
    try:
        yield
    finally:
        os.environ.pop(name, None)
        if previous is not None:
            os.environ[name] = previous


def patch_runner_selection(build_stock_runner: Callable[[Callable, Any], Runner]) -> None:
    """Let a hook, loop or dataset class select the runner, by its ``runner_type`` attribute.

    Our shipped configs name ``runner_type`` themselves. A config that inherits from one of
    MMPretrain's does not, and neither does the ``config.py`` of an earlier work dir. A hook cannot
    do the runner's checks, since the stock runner writes into the work dir before any hook runs.

    Args:
        build_stock_runner: Called with mmengine's ``from_cfg`` and any other config.
    """
    from_cfg = Runner.from_cfg.__func__  # type: ignore[attr-defined]

    def build_runner(cls: type[Runner], cfg: Any) -> Runner:
        runner_type = _find_runner_type(cfg) if cls is Runner else None
        if runner_type:
            return RUNNERS.get(runner_type).from_cfg(cfg)
        return build_stock_runner(functools.partial(from_cfg, cls), cfg)

    Runner.from_cfg = classmethod(build_runner)  # type: ignore[method-assign,assignment]


def _find_runner_type(cfg: Any) -> str | None:
    hooks = [*(cfg.get("default_hooks") or {}).values(), *(cfg.get("custom_hooks") or ())]
    loops = [cfg.get("train_cfg")]
    datasets = [(cfg.get("train_dataloader") or {}).get("dataset")]
    for registry, configs in ((HOOKS, hooks), (LOOPS, loops), (DATASETS, datasets)):
        for config in configs:
            cls = config.get("type") if isinstance(config, dict) else None
            if isinstance(cls, str):
                cls = registry.module_dict.get(cls.removeprefix("mmpretrain."))
            runner_type = getattr(cls, "runner_type", None)
            if runner_type:
                return runner_type
    return None


def patch_config_bases(package: str, directory: Path) -> None:
    """Resolve ``package::config.py``, which mmengine 0.10.7 does for a fixed list of packages."""
    get_cfg_path = Config._get_cfg_path

    def resolve_path(cfg_path: str, filename: str) -> tuple[str, str | None]:
        owner, separator, name = cfg_path.partition("::")
        if not separator or owner != package:
            return get_cfg_path(cfg_path, filename)
        return str(directory / f"{name.removesuffix('.py')}.py"), None

    Config._get_cfg_path = staticmethod(resolve_path)  # type: ignore[method-assign]


def patch_get_model(
    build_trained_model: Callable[[Any, Any, Any], Any],
    load_stock_model: Callable[[Callable[[], Any]], Any],
) -> None:
    """Make ``get_model`` and the inferencer take the whole model from one of our checkpoints.

    MMPretrain 1.2 takes only the weights, and would lose the classes, pipeline and calibration.

    Args:
        build_trained_model: Maps a config, a checkpoint and a device to the model, or to None if
            they are not ours. The inferencer decodes files with that model's ``load_image``.
        load_stock_model: Called for any other checkpoint, with MMPretrain's bound ``get_model``.
    """
    upstream_get_model = mmpretrain.get_model
    inferencer = mmpretrain.ImageClassificationInferencer
    upstream_preprocess = inferencer.preprocess

    @functools.wraps(upstream_get_model)
    def get_model(
        model: Any, pretrained: Any = False, device: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        is_unchanged = not any(args) and all(value is None for value in kwargs.values())
        trained = build_trained_model(model, pretrained, device) if is_unchanged else None
        if trained is not None:
            return trained
        build = functools.partial(upstream_get_model, model, pretrained, device, *args, **kwargs)
        return load_stock_model(build) if pretrained else build()

    @functools.wraps(upstream_preprocess)
    def preprocess(self: Any, inputs: list, batch_size: int = 1) -> Any:
        load = getattr(self.model, "load_image", None)
        images = (
            load(item) if load and not isinstance(item, np.ndarray) else item for item in inputs
        )
        return upstream_preprocess(self, images, batch_size)

    for module in (mmpretrain, mmpretrain.apis, mmpretrain.apis.model, mmpretrain.apis.base):
        vars(module)["get_model"] = get_model
    inferencer.preprocess = preprocess


def patch_constructor(cls: Any, configure: Callable[[Any], None]) -> None:
    """Call ``configure`` with each new instance of ``cls``.

    A backbone of MMPretrain 1.2 has no other access to its model's data preprocessor.
    """
    constructor = cls.__init__

    @functools.wraps(constructor)
    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        configure(self)

    cls.__init__ = initialize


def patch_timm_checkpoint_path(load_trained_model: Callable[[Any, Any], bool]) -> None:
    """Intercept ``create_model(checkpoint_path=...)``. timm 1.1 gives a model only the tensors.

    Args:
        load_trained_model: Called with the model and the path. It returns False if they are not
            ours, and timm then loads the file.
    """
    factory = vars(timm.models._factory)
    upstream_load = factory["load_checkpoint"]

    @functools.wraps(upstream_load)
    def load_checkpoint(model: Any, checkpoint_path: Any, *args: Any, **kwargs: Any) -> None:
        if not load_trained_model(model, checkpoint_path):
            upstream_load(model, checkpoint_path, *args, **kwargs)

    factory["load_checkpoint"] = load_checkpoint


def configure_log_files(logger: logging.Logger) -> None:
    """Log in UTF-8, and raise on a full disk. mmengine 0.10.7 would print a traceback a line."""
    for handler in logger.handlers:
        if isinstance(handler, logging.FileHandler) and isinstance(handler.stream, TextIOWrapper):
            handler.stream.reconfigure(encoding="utf-8", errors="backslashreplace")
            vars(handler)["handleError"] = functools.partial(_raise_write_error, handler)


def _raise_write_error(handler: logging.FileHandler, record: logging.LogRecord) -> None:
    error = sys.exc_info()[1]
    if isinstance(error, OSError):
        raise OSError(f"cannot write {handler.baseFilename} ({error.strerror})") from error
    type(handler).handleError(handler, record)


def close_log_files(logger: logging.Logger) -> None:
    """Close a run's log, which mmengine 0.10.7 keeps open until the process ends."""
    for handler in list(logger.handlers):
        if isinstance(handler, logging.FileHandler):
            logger.removeHandler(handler)
            handler.close()


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Hide the line that mmengine logs for each module that it builds."""
    previous_level = logging.root.manager.disable
    logging.disable(max(previous_level, logging.INFO))
    try:
        yield
    finally:
        logging.disable(previous_level)


def init_cpu_process_group() -> None:
    """Initialise gloo directly. mmengine 0.10.7 would select a CUDA device even for gloo."""
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")


def set_default_weight_decay(optim_wrapper: dict) -> None:
    """Write in the optimiser's default weight decay, which MMPretrain 1.2's layer decay needs."""
    optimizer = optim_wrapper["optimizer"]
    cls = getattr(torch.optim, str(optimizer.get("type")), None)
    parameter = cls and inspect.signature(cls).parameters.get("weight_decay")
    if parameter and "LearningRateDecay" in str(optim_wrapper.get("constructor")):
        optimizer.setdefault("weight_decay", parameter.default)


def initialize_momentum_buffers(optimizer: torch.optim.Optimizer, *_step_arguments: Any) -> None:
    """Create missing momentum buffers before a step.

    torch 2.14's fused SGD fails on a parameter that gets its first gradient after the others.
    """
    for group in optimizer.param_groups:
        if group.get("momentum") and not group.get("dampening"):
            for weight in group["params"]:
                if weight.grad is not None and "momentum_buffer" not in optimizer.state[weight]:
                    optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
