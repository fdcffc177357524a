"""Normalises the images, labels and groups that a Python caller passes."""

import math
import os
from collections.abc import Iterable
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from ..datasets.file_tree import find_images
from ..images import ImageSource
from ..utils.errors import UserError

Images = ImageSource | Iterable[ImageSource]


def iterate_images(images: Any) -> Iterable[ImageSource]:
    """Return the sources in one image, a directory, an array, a table column or a lazy sequence."""
    if isinstance(images, str | os.PathLike):
        is_directory = Path(os.path.expanduser(images)).is_dir()  # noqa: PTH111  For "~x.jpg".
        return find_images([os.fspath(images)])[0] if is_directory else [images]
    if hasattr(images, "columns"):  # Iterating over a DataFrame would yield its column names.
        if len(images.columns) != 1:
            raise UserError("give the table's column of images, and not the whole table")
        images = images.to_numpy()
    if isinstance(images, np.ndarray) and images.dtype.kind in "OU":
        return images.ravel().tolist()
    if isinstance(images, np.ndarray | Tensor):
        return images if images.ndim == 4 else [images]
    is_single = isinstance(images, bytes | bytearray | memoryview | Image.Image)
    return [images] if is_single or hasattr(images, "read") or not np.iterable(images) else images


def parse_labels(labels: Any, image_count: int) -> tuple[list[Any], list[str]]:
    """Validate one label for each image.

    Returns:
        The distinct labels in sorted order, and each image's class name.
    """
    values = _to_list("labels", labels, image_count)
    for index, value in enumerate(values):
        if _is_missing(value):
            raise UserError(f"image {index} has no label: leave the unlabelled images out")
    is_text = all(isinstance(value, str) for value in values)
    if not is_text and not all(_is_integer(value) for value in values):
        raise UserError("labels must be all strings, or all whole numbers")
    classes = sorted(set(values))
    if len(classes) < 2:
        raise UserError(f"every image has the label {classes[0]!r}: give two classes or more")
    names = {value: str(value) for value in classes}  # 1 and 1.0 are one class, with one name.
    return classes, [names[value] for value in values]


def parse_groups(groups: Any, image_count: int) -> list[str]:
    """Return each image's group name, which is empty for an image with no group."""
    values = [None] * image_count if groups is None else _to_list("groups", groups, image_count)
    return ["" if _is_missing(value) else str(value) for value in values]


def _to_list(name: str, values: Any, image_count: int) -> list[Any]:
    if np.iterable(values) and not hasattr(values, "shape"):
        values = list(values)
    array = np.asarray(values, dtype=object)
    if array.shape not in ((image_count,), (image_count, 1)):
        raise UserError(f"there are {image_count} images, and {name} of shape {array.shape}")
    return [value.item() if hasattr(value, "item") else value for value in array.ravel()]


def _is_integer(value: Any) -> bool:
    return isinstance(value, Real) and float(value).is_integer()


def _is_missing(value: Any) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or str(value) in ("", "<NA>")
