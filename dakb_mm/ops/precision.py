"""Dtype selection for second-order statistics, for which autocast's choice is too imprecise."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def disable_autocast(tensor: Tensor) -> AbstractContextManager:
    """Return a context manager that disables autocast on the device of ``tensor``."""
    if tensor.is_meta:
        return nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)


def promote_to_float32(tensor: Tensor) -> Tensor:
    """Cast ``tensor`` to float32, unless it is float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def choose_iterate_dtype(matrix: Tensor) -> torch.dtype:
    """Choose the dtype of the iterative solver's iterates for ``matrix``.

    Returns:
        float16 under autocast, since bfloat16 is too imprecise, and otherwise float32 or wider.
        Most CPUs are slow in float16, so a CPU gets it only under autocast to float16.
    """
    device_type = matrix.device.type
    if matrix.dtype == torch.float64:
        return torch.float64
    if matrix.is_meta or not torch.is_autocast_enabled(device_type):
        return torch.float32
    if device_type == "cpu" and torch.get_autocast_dtype(device_type) != torch.float16:
        return torch.float32
    return torch.float16
