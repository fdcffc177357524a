"""A runner that builds the model, the optimiser and the evaluator to suit the device."""

import itertools
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.evaluator import Evaluator
from mmengine.logging import MMLogger
from mmengine.model import convert_sync_batchnorm, is_model_wrapper, revert_sync_batchnorm
from mmengine.runner import Runner
from mmpretrain.registry import MODEL_WRAPPERS
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...models import contract
from ...utils.devices import set_current_device
from ...utils.upstream import configure_log_files, set_default_weight_decay
from ..config import get_stage_lengths
from ..config_keys import require_matching_custom_keys
from ..fast_path import FastPath, patch_fused_sgd
from ..hooks.logging_hooks import ESSENTIAL, filter_terminal_log
from ..seeded_loader import fork_rng
from .compiling import compile_model, compile_neck_and_head, should_compile

_DEFAULT_MODEL_WRAPPER = "MMDistributedDataParallel"


class DeviceRunner(Runner):
    """Builds the model, the optimiser and the evaluator on the device's ``fast_path``."""

    cfg: Any
    model: Any
    fast_path: FastPath

    @property
    def unwrapped_model(self) -> Any:
        """The model, without any wrapper for distributed training."""
        return self.model.module if is_model_wrapper(self.model) else self.model

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        # The name has a resolution of one second, and two runs with one name would share a log.
        if MMLogger.check_instance_created(self._experiment_name):
            self._experiment_name += f"_{uuid.uuid4().hex[:4]}"
        logger = super().build_logger(*args, **kwargs)
        configure_log_files(logger)
        if self.cfg.get("brief_log"):
            filter_terminal_log(logger)
        return logger

    def wrap_model(self, model_wrapper_cfg: dict | None, model: Any) -> nn.Module:
        """Move the model to ``cfg.device`` and wrap it. mmengine would choose its own device."""
        self.fast_path = FastPath.from_config(self.cfg)
        device = self.fast_path.device
        set_current_device(device)
        contract.choose_precision(model, device, self.cfg.get("precision", "auto"))
        contract.restore_full_state_dict(model)
        model = model.to(device)
        if not self.distributed:
            return revert_sync_batchnorm(model)
        if self.cfg.get("sync_bn"):
            model = convert_sync_batchnorm(model, self.cfg.sync_bn)

        wrapper_cfg = {"type": _DEFAULT_MODEL_WRAPPER, **(model_wrapper_cfg or {})}
        defaults: dict[str, Any] = {"module": model}
        if wrapper_cfg["type"] == _DEFAULT_MODEL_WRAPPER:
            modules = model.modules()
            has_unused = any(getattr(module, "has_unused_parameters", False) for module in modules)
            defaults["find_unused_parameters"] = self.cfg.get("find_unused_parameters", has_unused)
            defaults["broadcast_buffers"] = False
        if issubclass(MODEL_WRAPPERS.get(wrapper_cfg["type"]), DistributedDataParallel):
            is_cpu = device.type == "cpu"
            defaults["device_ids"] = None if is_cpu else [int(os.environ["LOCAL_RANK"])]
        return MODEL_WRAPPERS.build(wrapper_cfg, default_args=defaults)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        if not isinstance(optim_wrapper, dict) or "optimizer" not in optim_wrapper:
            return super().build_optim_wrapper(optim_wrapper)
        names = [name for name, _ in self.unwrapped_model.named_parameters()]
        require_matching_custom_keys(optim_wrapper, names)
        config = self.fast_path.configure_optim_wrapper(optim_wrapper)
        set_default_weight_decay(config)
        return patch_fused_sgd(super().build_optim_wrapper(config))

    def build_evaluator(self, evaluator: Any) -> Evaluator:
        built = super().build_evaluator(evaluator)
        for metric in built.metrics:
            # 'cpu' gathers results through ./.dist_test, a directory that machines may not share.
            if metric.collect_dir is None:
                metric.collect_device = "gpu"
        return built

    def dump_config(self) -> None:
        """Do nothing. mmengine would overwrite any file with the config's name, even the config."""

    def _maybe_compile(self, target: str) -> None:
        """Try a step of stage 2, compile, and log the settings, just before the loop runs."""
        loop = self.train_loop
        stage2_start = get_stage_lengths(self.cfg.train_cfg)[0] * len(loop.dataloader)
        stage2_steps = loop.max_iters - max(loop.iter, stage2_start)
        if stage2_steps > 0 and loop.iter < stage2_start:
            self._run_trial_step()
        compiled = self._compile(stage2_steps, loop.dataloader.batch_size or 0)
        uses_optimizer = stage2_steps > 0 or not self.cfg.train_cfg.get("direct_fit")
        line = self.fast_path.describe(
            contract.get_frozen_precision(self.unwrapped_model),
            self.optim_wrapper if uses_optimizer else None,
            loop.dataloader.num_workers,
            compiled,
        )
        self.logger.info(line, extra=ESSENTIAL)

    def _compile(self, step_count: int, batch_size: int) -> str | None:
        """Compile what the config requests, or else what saves time, and return its description."""
        options = self.cfg.get("compile")
        model = self.unwrapped_model
        if options or options == {}:
            compile_model(model, dict(options) if isinstance(options, dict) else {})
            return "the whole model"
        image_count = step_count * batch_size
        if options is None and should_compile(model, self.fast_path.device, image_count):
            compile_neck_and_head(model, batch_size, self._warn_compile_failure)
            return "the neck and the head"
        return None

    def _warn_compile_failure(self, error: Exception) -> None:
        cause = str(error).strip().partition("\n")[0][:200]
        self.logger.warning(f"Compiling failed, so training continues uncompiled ({cause}).")

    def _run_trial_step(self) -> None:
        """Run one discarded step of stage 2, so that too little memory is found before stage 1."""
        model = self.unwrapped_model
        loader = self.train_dataloader
        wrapper: Any = self.optim_wrapper
        # The optimiser does not step, so these tensors reserve the memory of its state.
        is_sgd = isinstance(getattr(wrapper, "optimizer", None), torch.optim.SGD)
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        buffer_count = 1 if is_sgd else 2
        reserved = [torch.empty_like(weight) for weight in trainable for _ in range(buffer_count)]
        with fork_rng(self.seed), _preserve_model_state(model):
            batch_size = self.cfg.train_dataloader.get("batch_size", 1)
            batch = loader.collate_fn(list(itertools.islice(loader.dataset, batch_size)))
            with wrapper.optim_context(model.train()):
                losses = model._run_forward(model.data_preprocessor(batch, True), mode="loss")
            model.parse_losses(losses)[0].backward()
        del reserved


@contextmanager
def _preserve_model_state(model: nn.Module) -> Iterator[None]:
    """Undo a training pass's changes to statistics, gradients and self-initialising modules."""
    tensors = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
    attributes = {module: dict(vars(module)) for module in model.modules()}
    yield
    model.zero_grad()
    for module, values in attributes.items():
        vars(module).update(values)
    for name, tensor in model.state_dict().items():
        tensor.copy_(tensors[name])
