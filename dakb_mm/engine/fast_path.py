"""Selects the fastest settings for a device. None is stored, since a run may change machines."""

import copy
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from torch.utils._pytree import tree_leaves

from ..features.batching import count_available_cores
from ..utils.devices import PRECISIONS, choose_device, format_dtype, get_half_dtype
from ..utils.errors import UserError, require_choice
from ..utils.upstream import initialize_momentum_buffers
from .seeded_loader import fork_rng

_MAX_WORKERS = 16
# Where Linux keeps the batches that workers hand over. Docker gives it 64 MB by default.
SHARED_MEMORY = Path("/dev/shm")
_FUSABLE_OPTIMIZERS = ("SGD", "Adam", "AdamW")
_MIXED_WRAPPERS = ("AmpOptimWrapper", "MixedPrecisionOptimWrapper")


@dataclass(frozen=True)
class FastPath:
    """Configures the optimiser and the data loaders for a device.

    Attributes:
        device: The device.
        training_dtype: The 16-bit type of mixed-precision training, or None for float32.
    """

    device: torch.device
    training_dtype: torch.dtype | None

    @classmethod
    def from_config(cls, cfg: Config | dict) -> "FastPath":
        """Select the settings from a config's ``device``, ``precision`` and ``optim_wrapper``."""
        device = choose_device(cfg.get("device"))
        precision = cfg.get("precision", "auto")
        require_choice("precision", precision, PRECISIONS)
        if precision == "full":
            return cls(device, None)
        if precision == "mixed" and device.type == "cpu" and not get_half_dtype(device):
            raise UserError(
                "`precision=mixed` needs a GPU, or a CPU that has bfloat16: leave it out"
            )
        wrapper = cfg.get("optim_wrapper") or {}
        wrapper_type = _get_wrapper_type(wrapper)
        is_requested = precision == "mixed" or wrapper_type in _MIXED_WRAPPERS
        if not (is_requested or (device.type == "cuda" and wrapper_type == "OptimWrapper")):
            return cls(device, None)
        configured_dtype = getattr(torch, str(wrapper.get("dtype")), None)
        return cls(device, configured_dtype or get_half_dtype(device) or torch.bfloat16)

    def configure_optim_wrapper(self, config: dict, allow_mixed: bool = True) -> dict:
        """Return a copy of an ``optim_wrapper`` config, in this precision and fused if possible."""
        config = copy.deepcopy(dict(config))
        dtype = self.training_dtype if allow_mixed else None
        is_standard = _get_wrapper_type(config) in ("OptimWrapper", *_MIXED_WRAPPERS)
        if is_standard and dtype:
            config["type"] = "mmpretrain.MixedPrecisionOptimWrapper"
            config.update(device_type=self.device.type, dtype=format_dtype(dtype))
        elif is_standard:
            config["type"] = "OptimWrapper"
            config.pop("dtype", None)
            config.pop("loss_scale", None)
        optimizer = config.get("optimizer") or {}
        # A loss scaler and a fused optimiser must agree on skipped steps, across resumed runs too.
        can_fuse = self.device.type in ("cpu", "cuda") and dtype != torch.float16
        if can_fuse and optimizer.get("type") in _FUSABLE_OPTIMIZERS and "foreach" not in optimizer:
            optimizer.setdefault("fused", True)
        return config

    def configure_loader(self, config: dict) -> dict:
        """Return a copy of a data loader config, with a default worker count for this machine."""
        is_cuda = self.device.type == "cuda"
        defaults = {
            "persistent_workers": True,
            "pin_memory": is_cuda,
            "collate_fn": {"type": "default_collate"},
        }
        config = defaults | dict(config)
        if "num_workers" not in config:
            has_workers = self.count_workers() > 0  # Measuring a batch loads an image.
            config["num_workers"] = self.count_workers(_measure_batch(config)) if has_workers else 0
        config["persistent_workers"] = bool(config["persistent_workers"] and config["num_workers"])
        config["pin_memory"] = config["pin_memory"] and is_cuda
        return config

    def count_workers(self, batch_bytes: int = 0) -> int:
        """Return the worker count that fits the cores, and shared memory for ``batch_bytes``."""
        cores = count_available_cores()
        # On a CPU the network needs the cores far more than image decoding does.
        count = min(cores // 8 if self.device.type == "cpu" else max(cores - 1, 1), _MAX_WORKERS)
        if not batch_bytes or not SHARED_MEMORY.is_dir():
            return count
        process_count = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        batch_capacity = shutil.disk_usage(SHARED_MEMORY).free // process_count // batch_bytes
        # Each worker prefetches two batches, and training holds two more.
        return min(count, max(batch_capacity // 2 - 1, 0))

    def describe(
        self,
        frozen_precision: str,
        wrapper: Any = None,
        worker_count: int = 0,
        compiled: str | None = None,
    ) -> str:
        """Describe the settings in one line. ``wrapper`` is None for a run with no optimiser."""
        is_cuda = self.device.type == "cuda"
        name = f" ({torch.cuda.get_device_name(self.device)})" if is_cuda else ""
        if wrapper is None:
            return f"Running on {self.device}{name}: frozen passes in {frozen_precision}."
        optimizer = "a fused" if _get_fused_optimizer(wrapper) else "a plain"
        return (
            f"Running on {self.device}{name}: training in {format_dtype(self.training_dtype)}, "
            f"frozen passes in {frozen_precision}, {optimizer} optimiser, "
            f"{compiled or 'nothing'} compiled, {worker_count} loader workers."
        )


def _get_wrapper_type(config: dict) -> str:
    return str(config.get("type") or "OptimWrapper").rpartition(".")[2]


def _measure_batch(loader: dict) -> int:
    """Return the bytes of one batch of a loader config that holds a built dataset."""
    with fork_rng(0):  # A random pipeline must not consume the run's random numbers.
        sample = next(iter(loader.get("dataset", ())), None)
    tensors = [leaf for leaf in tree_leaves(sample) if isinstance(leaf, torch.Tensor)]
    return loader.get("batch_size", 1) * sum(tensor.nbytes for tensor in tensors)


def _get_fused_optimizer(wrapper: Any) -> torch.optim.Optimizer | None:
    optimizer = getattr(wrapper, "optimizer", None)  # An OptimWrapperDict has none.
    return optimizer if optimizer is not None and optimizer.defaults.get("fused") else None


def patch_fused_sgd(wrapper: Any) -> Any:
    """Register ``initialize_momentum_buffers`` if ``wrapper`` holds a fused SGD, and return it."""
    optimizer = _get_fused_optimizer(wrapper)
    if isinstance(optimizer, torch.optim.SGD):
        optimizer.register_step_pre_hook(initialize_momentum_buffers)
    return wrapper
