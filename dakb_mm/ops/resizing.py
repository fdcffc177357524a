"""Resizing with antialiasing, as two matrix multiplications.

Apple's MPS lacks that resize input_size torch 2.8, OpenVINO ignores its antialiasing and TensorRT
rejects it. timm uses it on a ViT's position embedding.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .precision import disable_autocast

_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


def resize_with_matmul(maps: Tensor, size: Sequence[int], mode: str) -> Tensor:
    """Compute ``F.interpolate(maps, size, mode=mode, antialias=True)``.

    Args:
        maps: ``(B, C, h, w)``.
        size: The output height and width.
        mode: ``'bilinear'`` or ``'bicubic'``.

    Returns:
        ``(B, C, *size)``.
    """
    row_filter, column_filter = (
        torch.from_numpy(_build_filter_matrix(int(input_size), int(output_size), mode)).to(maps)
        for input_size, output_size in zip(maps.shape[2:], size, strict=True)
    )
    with disable_autocast(maps):
        return row_filter @ maps @ column_filter.mT


def _build_filter_matrix(input_size: int, output_size: int, mode: str) -> np.ndarray:
    # torch uses the same filter as Pillow, whose result a tracer treats as a constant.
    identity = Image.fromarray(np.eye(input_size, dtype=np.float32))
    return np.array(identity.resize((input_size, output_size), _FILTERS[mode]))


class PortableResizeMode(TorchFunctionMode):
    """Context manager that runs an antialiased ``F.interpolate`` as ``resize_with_matmul``."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.interpolate and kwargs.get("antialias") and not kwargs.get("align_corners"):
            return resize_with_matmul(args[0], kwargs["size"], kwargs["mode"])
        return func(*args, **kwargs)
