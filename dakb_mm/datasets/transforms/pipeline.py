"""Edits pipeline configs, and runs a test pipeline outside a dataset."""

import os
from dataclasses import dataclass

import numpy as np
from mmcv.transforms import CenterCrop, LoadImageFromFile
from mmengine.config import ConfigDict
from mmpretrain.datasets.transforms import EfficientNetCenterCrop, PackInputs
from mmpretrain.registry import TRANSFORMS
from torch import Tensor

from ...images import ImageSource, UnusableImageError
from ...utils.errors import UserError
from ...utils.registry import require_registered
from .processing import CropBottom, LoadImage, is_deterministic, replace_image_loader

_CROP_TYPES = ("CenterCrop", "ShiftedCenterCrop", "RandomCrop")


def set_image_size(pipeline: list[ConfigDict], size: int) -> None:
    """Set the side of the network's input, in place. A resize keeps its ratio to the crop.

    Args:
        pipeline: The configs of the transforms.
        size: The side in pixels, from 32 to 4096.
    """
    if not 32 <= size <= 4096:
        raise UserError(f"--image-size must be from 32 to 4096, not {size}")
    steps = {step["type"]: step for step in pipeline}
    crop = next((steps[name] for name in _CROP_TYPES if name in steps), None)
    if "RandomResizedCrop" in steps:
        steps["RandomResizedCrop"].scale = size
    elif crop and "ResizeEdge" in steps and isinstance(crop.crop_size, int):
        steps["ResizeEdge"].scale = round(steps["ResizeEdge"].scale * size / crop.crop_size)
        crop.crop_size = size
    elif not crop and "Resize" in steps and not steps["Resize"].get("keep_ratio"):
        steps["Resize"].scale = (size, size)
    else:
        raise UserError(
            "--image-size needs a Resize, or a ResizeEdge and a square crop: edit the pipeline"
        )


def remove_flips(pipeline: list[ConfigDict]) -> None:
    """Remove each ``RandomFlip`` from a pipeline config, in place."""
    pipeline[:] = [step for step in pipeline if step["type"] != "RandomFlip"]


@dataclass
class Crop:
    """A network's input, and the region of the source image that it covers.

    Attributes:
        pixels: ``(3, H, W)``, BGR uint8.
        window: ``(4,)``, the region's ``(x1, y1, x2, y2)`` in the source image.
    """

    pixels: Tensor
    window: np.ndarray

    def map_boxes_to_image(self, boxes: np.ndarray) -> np.ndarray:
        """Map ``(..., 4)`` boxes from the crop's coordinates to the source image's."""
        _, height, width = self.pixels.shape
        scale = (self.window[2:] - self.window[:2]) / (width, height)
        return boxes * np.tile(scale, 2) + np.tile(self.window[:2], 2)


class Preprocessing:
    """Decodes an image and applies a test pipeline of deterministic transforms.

    Args:
        pipeline: The configs of the transforms.
        decoding: The decoding mode: see ``replace_image_loader``.

    Attributes:
        config: The configs of the transforms that change pixels.
        srgb: Whether colour profiles are applied.
        steps: The complete pipeline, from a path to a packed sample.
    """

    def __init__(self, pipeline: list[dict], decoding: str = "full-srgb") -> None:
        self.decoding = decoding
        self.srgb = decoding.endswith("-srgb")
        self.config: list[dict] = []
        loader = LoadImageFromFile()
        transforms = []
        for step in pipeline:
            cls = require_registered(step.get("type"), TRANSFORMS)
            if not is_deterministic(cls):
                raise UserError(
                    f"the test pipeline has {step['type']}, which may be random: use resizes and "
                    "centre crops, or give its class the attribute deterministic = True"
                )
            kwargs = {key: value for key, value in step.items() if key not in ("type", "_scope_")}
            if cls is LoadImageFromFile:
                loader = cls(color_type=kwargs.get("color_type", "color"))
            elif cls is not PackInputs:
                transforms.append(cls(**kwargs))
                self.config.append({"type": cls.__name__, **kwargs})
        self.steps = replace_image_loader([loader, *transforms, PackInputs()], decoding)

    def load(self, source: ImageSource) -> np.ndarray:
        """Decode an image to an EXIF-transposed ``(height, width, 3)`` BGR uint8 array."""
        if isinstance(source, str | os.PathLike):
            source = os.path.expanduser(source)  # noqa: PTH111
        loader = self.steps[0]
        if isinstance(loader, LoadImage):
            return loader.read(source)
        # LoadImage runs even for a path, because its errors say what is wrong with the file.
        image = LoadImage(srgb=self.srgb).read(source)
        return loader({"img_path": source})["img"] if isinstance(source, str) else image

    def pixels(self, source: ImageSource) -> Tensor:
        """Decode and crop an image, and return the ``(3, H, W)`` BGR uint8 input."""
        return self.crop(self.load(source)).pixels

    def crop(self, image: np.ndarray) -> Crop:
        """Transform a ``(height, width, 3)`` BGR image, and track the region that remains."""
        origin = np.zeros(2)
        extent = _get_size(image).astype(float)
        results = {"img": image}
        for step in self.steps[1:-1]:
            input_size = _get_size(results["img"])
            try:
                results = step(results)
            except UserError as error:
                raise UnusableImageError(str(error)) from error
            crop_size = _get_size(results["img"])
            if isinstance(step, EfficientNetCenterCrop):  # It resizes after it crops.
                fraction = step.crop_size / (step.crop_size + step.crop_padding)
                crop_size = np.full(2, fraction * input_size.min())
            if isinstance(step, CenterCrop | EfficientNetCenterCrop):
                origin += np.round(np.maximum(input_size - crop_size, 0) / 2) * extent / input_size
            if isinstance(step, CenterCrop | EfficientNetCenterCrop | CropBottom):
                extent *= crop_size / input_size
        return Crop(PackInputs.format_input(results["img"]), np.r_[origin, origin + extent])


def _get_size(image: np.ndarray) -> np.ndarray:
    """Return ``(width, height)``."""
    return np.array(image.shape[1::-1])
