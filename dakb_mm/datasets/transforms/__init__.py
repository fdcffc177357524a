"""The transforms from an image to a network's input, shared by training, inference and export."""

from .pipeline import Crop, Preprocessing, remove_flips, set_image_size
from .processing import (
    CropBottom,
    LoadImage,
    ShiftedCenterCrop,
    is_deterministic,
    replace_image_loader,
)

__all__ = [
    "Crop",
    "CropBottom",
    "LoadImage",
    "Preprocessing",
    "ShiftedCenterCrop",
    "is_deterministic",
    "remove_flips",
    "replace_image_loader",
    "set_image_size",
]
