"""Emulate tensor-core rounding on a CPU, for compare_solvers.py and the tests."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_MATMUL_OPS = (_aten.mm, _aten.bmm, _aten.addmm, _aten.baddbmm, _aten.baddbmm_)
# TF32 lacks the last 13 bits of a float32.
_TF32_UNIT = 1 << 13


class TensorCoreMode(TorchDispatchMode):
    """Context manager that rounds matrix multiplications as a tensor core does, at float32 speed.

    float16 operands are multiplied and summed in float32, and the result is rounded once. float32
    operands are first rounded to TF32.

    Args:
        truncate: Round to TF32 towards zero, instead of to nearest.
    """

    def __init__(self, truncate: bool = False) -> None:
        super().__init__()
        self._rounding_offset = 0 if truncate else _TF32_UNIT // 2

    def _round_to_tf32(self, operand: Tensor) -> Tensor:
        bits = operand.view(torch.int32) + self._rounding_offset
        return (bits & -_TF32_UNIT).view(torch.float32)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        dtype = args[-1].dtype if func.overloadpacket in _MATMUL_OPS else None
        if dtype == torch.float16:
            result = func(*(operand.float() for operand in args), **kwargs)
            return args[0].copy_(result) if func.overloadpacket is _aten.baddbmm_ else result.half()
        if dtype == torch.float32:
            args = (*args[:-2], *map(self._round_to_tf32, args[-2:]))
        return func(*args, **kwargs)


@contextmanager
def emulate_mixed_precision() -> Iterator[None]:
    """Emulate the solver's arithmetic under a GPU's autocast: float16 iterates, and TF32."""
    with torch.autocast("cpu", torch.float16), TensorCoreMode():
        yield
