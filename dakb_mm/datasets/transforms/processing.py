"""Transforms that MMPretrain lacks."""

import math
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform, CenterCrop, LoadImageFromFile, Resize
from mmpretrain.datasets.transforms import (
    EfficientNetCenterCrop,
    PackInputs,
    RandomResizedCrop,
    ResizeEdge,
)
from mmpretrain.registry import TRANSFORMS

from ...images import ImageSource, UnusableImageError, decode_image
from ...utils.errors import UserError, require_choice

DECODINGS = ("draft-srgb", "full-srgb", "draft", "full")


@TRANSFORMS.register_module()
class CropBottom(BaseTransform):
    """Removes the bottom rows of pixels, where FGVC-Aircraft has its copyright banner.

    Args:
        pixels: The number of rows to remove.
    """

    deterministic = True

    def __init__(self, pixels: int) -> None:
        self.pixels = pixels

    def transform(self, results: dict) -> dict:
        height = results["img"].shape[0]
        if not 0 <= self.pixels < height:
            name = results.get("img_path", "the image")
            raise UserError(f"cannot crop {self.pixels} rows from {name}, which has {height}")
        results["img"] = results["img"][: height - self.pixels]
        results["img_shape"] = results["img"].shape[:2]
        return results

    def __repr__(self) -> str:
        return f"CropBottom(pixels={self.pixels})"


@TRANSFORMS.register_module()
class ShiftedCenterCrop(BaseTransform):
    """A square centre crop, moved left or right and up or down at random.

    It never pads: where the image has too little margin, the shift is shorter.

    Args:
        crop_size: The side of the crop, in pixels.
        sideways: The horizontal shift, in pixels.
        vertical: The vertical shift, in pixels.
    """

    def __init__(self, crop_size: int, sideways: int = 5, vertical: int = 3) -> None:
        self.crop_size = crop_size
        self.sideways = sideways
        self.vertical = vertical

    def transform(self, results: dict) -> dict:
        margin = np.subtract(results["img"].shape[:2], self.crop_size)
        if margin.min() < 0:
            raise UserError(f"resize the short side to {self.crop_size} or more before this crop")
        shift = np.random.choice((-1, 1), 2) * (self.vertical, self.sideways)
        top, left = np.clip(margin // 2 + shift, 0, margin)
        results["img"] = results["img"][top : top + self.crop_size, left : left + self.crop_size]
        results["img_shape"] = results["img"].shape[:2]
        return results

    def __repr__(self) -> str:
        return f"ShiftedCenterCrop({self.crop_size}, {self.sideways}, {self.vertical})"


class LoadImage(BaseTransform):
    """Loads an image as ``LoadImageFromFile`` does, but with this package's decoder.

    Args:
        shorter_side: Lets the decoder downscale while the shorter side stays at least this long.
            None decodes at full resolution.
        srgb: Whether to apply an embedded colour profile.
    """

    deterministic = True

    def __init__(self, shorter_side: int | None = None, srgb: bool = True) -> None:
        self.shorter_side = shorter_side
        self.srgb = srgb

    def read(self, source: ImageSource) -> np.ndarray:
        """Decode to an EXIF-transposed ``(height, width, 3)`` uint8 array, in MM's BGR order."""
        return cv2.cvtColor(decode_image(source, self.shorter_side, self.srgb), cv2.COLOR_RGB2BGR)

    def transform(self, results: dict) -> dict:
        try:
            results["img"] = self.read(results["img_path"])
        except UnusableImageError as error:
            raise UnusableImageError(f"{results['img_path']}: {error}") from error
        results["img_shape"] = results["ori_shape"] = results["img"].shape[:2]
        return results

    def __repr__(self) -> str:
        return f"LoadImage(shorter_side={self.shorter_side}, srgb={self.srgb})"


def replace_image_loader(steps: list[Any], decoding: str) -> list[Any]:
    """Replace a leading ``LoadImageFromFile`` for uint8 colour images with ``LoadImage``.

    Args:
        steps: The transforms of a pipeline.
        decoding: ``'draft'`` decodes at no higher resolution than the next transform needs, and
            ``'full'`` at full resolution. The suffix ``'-srgb'`` applies a colour profile.

    Returns:
        The new transforms, or ``steps`` if it starts with any other transform.
    """
    require_choice("decoding", decoding, DECODINGS)
    loader: Any = steps[0] if steps else None
    if type(loader) is not LoadImageFromFile or loader.color_type != "color" or loader.to_float32:
        return steps
    shorter_side = None
    if decoding.startswith("draft") and len(steps) > 1:
        shorter_side = _get_required_side(steps[1])
    return [LoadImage(shorter_side, decoding.endswith("-srgb")), *steps[1:]]


def _get_required_side(step: BaseTransform) -> int | None:
    """Return the shorter side at which ``step`` never upsamples, or None if it is unknown."""
    if type(step) is ResizeEdge:
        return step.scale
    if type(step) is Resize and step.scale is not None:
        return max(step.scale)
    if type(step) is RandomResizedCrop:
        min_aspect_ratio = min(step.aspect_ratio_range[0], 1 / step.aspect_ratio_range[1], 1)
        min_side_fraction = (step.crop_ratio_range[0] * min_aspect_ratio) ** 0.5
        return math.ceil(max(step.scale) / min_side_fraction) if min_side_fraction else None
    return None


# Upstream transforms have no `deterministic` attribute. Types must match exactly, since a subclass
# may be random.
_UPSTREAM_DETERMINISTIC = (
    LoadImageFromFile,
    Resize,
    ResizeEdge,
    CenterCrop,
    EfficientNetCenterCrop,
    PackInputs,
)


def is_deterministic(cls: type) -> bool:
    """Return whether a transform class itself sets ``deterministic``, or is known to be so."""
    return vars(cls).get("deterministic", cls in _UPSTREAM_DETERMINISTIC)
