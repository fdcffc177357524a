"""Mixed precision on any device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmpretrain.registry import OPTIM_WRAPPERS
from torch import nn

from ...utils.errors import require_choice


@OPTIM_WRAPPERS.register_module()
class MixedPrecisionOptimWrapper(AmpOptimWrapper):
    """Trains in mixed precision on any device. The runner selects it automatically.

    Args:
        device_type: Such as ``'cuda'`` or ``'cpu'``.
        dtype: ``'bfloat16'``, ``'float16'`` or ``'float32'``.
        loss_scale: As for ``AmpOptimWrapper``. Only float16 needs it, and scaling makes each step
            wait for the device, so it is off otherwise.
        **kwargs: As for ``OptimWrapper``.
    """

    def __init__(
        self,
        device_type: str,
        dtype: str = "bfloat16",
        loss_scale: str | float | dict = "dynamic",
        **kwargs: Any,
    ) -> None:
        require_choice("optim_wrapper.dtype", dtype, ("bfloat16", "float16", "float32"))
        OptimWrapper.__init__(self, **kwargs)
        self.device_type = device_type
        self.cast_dtype = getattr(torch, dtype)
        self._scale_update_param = None
        scaling = dict(loss_scale) if isinstance(loss_scale, dict) else {}
        if isinstance(loss_scale, int | float):
            self._scale_update_param = float(loss_scale)
            scaling["init_scale"] = float(loss_scale)
        scaling.setdefault("enabled", dtype == "float16")
        self.loss_scaler = torch.amp.GradScaler(device_type, **scaling)

    def load_state_dict(self, state_dict: dict) -> None:
        # A run in bfloat16 stores an empty scaler, which one in float16 would refuse.
        kept = {key: value for key, value in state_dict.items() if value or key != "loss_scaler"}
        super().load_state_dict(kept)

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        is_half = self.cast_dtype != torch.float32
        autocast = torch.autocast(self.device_type, self.cast_dtype, enabled=is_half)
        with OptimWrapper.optim_context(self, model), autocast:
            yield
