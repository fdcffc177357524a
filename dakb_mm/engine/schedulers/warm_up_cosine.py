"""A learning rate schedule that adapts to the run's length."""

import math
from typing import Any

from mmengine.optim.scheduler import _ParamScheduler
from mmpretrain.registry import PARAM_SCHEDULERS

from ...utils.errors import UserError


@PARAM_SCHEDULERS.register_module()
class WarmUpCosineLR(_ParamScheduler):
    """Warms the learning rate up linearly, and then decays it to 0 along a cosine.

    mmengine's two schedulers for this need their boundary as a number, which is wrong as soon as
    the epochs or the data change.

    Args:
        optimizer: Supplied by the runner, as is ``end``.
        warm_up: The fraction of the steps that the warm-up takes.
        **kwargs: As for mmengine's schedulers. ``by_epoch`` must be False.
    """

    def __init__(self, optimizer: Any, warm_up: float = 0.05, **kwargs: Any) -> None:
        if not 0 <= warm_up < 1 or kwargs.get("by_epoch", True):
            raise UserError("WarmUpCosineLR needs by_epoch=False and a warm_up from 0 to under 1")
        self.warm_up = warm_up
        super().__init__(optimizer, param_name="lr", **kwargs)

    def _get_value(self) -> list[float]:
        progress = (self.last_step + 0.5) / (self.end - self.begin)
        if progress < self.warm_up:
            factor = progress / self.warm_up
        else:
            factor = (1 + math.cos(math.pi * (progress - self.warm_up) / (1 - self.warm_up))) / 2
        return [base_lr * factor for base_lr in self.base_values]
