"""Validation of image sources: the accepted types, file formats and sizes."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
from PIL import Image, ImageFile
from torch import Tensor, uint8

from ..utils.errors import UserError

ImageSource: TypeAlias = str | os.PathLike | bytes | IO[bytes] | Image.Image | np.ndarray | Tensor

# Pillow supports more formats, but some of those, such as EPS, run an external program.
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000", "SUN")
JPEG_FORMATS = ("JPEG", "MPO")
# Rereading an EPS file rejects it, whereas loading it would run Ghostscript.
_REREAD_FORMATS = (*PILLOW_FORMATS, "MPO", "HEIF", "EPS")

# This admits a 200-megapixel phone camera. Such an image takes 750 MB when decoded.
MAX_PIXELS = 250_000_000
# Resizing the shorter side scales the longer side by the same factor.
MAX_ASPECT_RATIO = 50
_OVER_MAX_PIXELS = f"over the limit of {MAX_PIXELS // 10**6} megapixels"
# Pillow warns above MAX_IMAGE_PIXELS, but rejects an AVIF frame above half of it.
_RAISED_PILLOW_LIMIT = 2 * MAX_PIXELS
_RAISED_LIMIT_VARIABLE = "DAKB_MM_RAISE_PIXEL_LIMIT"

# Several threads may share one file object or PIL image, which has a single file position.
SHARED_SOURCE_LOCK = threading.Lock()


class UnusableImageError(UserError):
    """Raised when one image cannot be used. Other images of the same job may still be usable."""


def raise_pixel_limit() -> None:
    """Raise ``PIL.Image.MAX_IMAGE_PIXELS``, so that images of up to 250 megapixels open silently.

    The setting is process-wide, so an application calls this, and a library does not. It also
    applies to child processes that start afterwards, such as DataLoader workers.
    """
    os.environ[_RAISED_LIMIT_VARIABLE] = "1"
    inherit_pixel_limit()


def inherit_pixel_limit() -> None:
    """Apply a parent's ``raise_pixel_limit``: a spawned process inherits only the environment."""
    if os.environ.get(_RAISED_LIMIT_VARIABLE) and not _is_pillow_limit_raised():
        Image.MAX_IMAGE_PIXELS = _RAISED_PILLOW_LIMIT


def _is_pillow_limit_raised() -> bool:
    return Image.MAX_IMAGE_PIXELS is None or Image.MAX_IMAGE_PIXELS >= _RAISED_PILLOW_LIMIT


def require_supported_size(width: int, height: int) -> None:
    """Raise ``UnusableImageError`` if the size exceeds ``MAX_PIXELS`` or ``MAX_ASPECT_RATIO``."""
    if width * height > MAX_PIXELS:
        raise UnusableImageError(f"{width} x {height} is {_OVER_MAX_PIXELS}")
    if max(width, height, 1) > MAX_ASPECT_RATIO * min(width, height):
        raise UnusableImageError(
            f"{width} x {height} is thinner than the limit of {MAX_ASPECT_RATIO} to 1"
        )


@contextmanager
def wrap_read_errors() -> Iterator[None]:
    """Convert a failure to read an image into an ``UnusableImageError`` that names the cause."""
    try:
        yield
    except (UnusableImageError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise UnusableImageError("missing") from error
    except PermissionError as error:
        raise UnusableImageError("no permission to read it") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        if _is_pillow_limit_raised():
            raise UnusableImageError(_OVER_MAX_PIXELS) from error
        raise UnusableImageError(
            f"too large for PIL.Image.MAX_IMAGE_PIXELS={Image.MAX_IMAGE_PIXELS}: "
            "call dakb_mm.images.raise_pixel_limit() first"
        ) from error
    except Exception as error:  # Each decoder has its own exception types.
        raise UnusableImageError("damaged or not an image") from error


def resolve_source(source: ImageSource) -> Path | bytes | Image.Image:
    """Normalize a source to a path, file content or a loaded image, without modifying it."""
    if isinstance(source, str | os.PathLike):
        # Path.expanduser raises for a name such as "~x.jpg".
        return Path(os.path.expanduser(source))  # noqa: PTH111
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, Tensor):
        source = _to_array(source)
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.ndim < 2 or source.shape[2:] not in ((), (3,), (4,)):
            raise UnusableImageError(
                f"give uint8 RGB of shape (height, width, 3), not {source.dtype} {source.shape}"
            )
        source = Image.fromarray(source)
    with SHARED_SOURCE_LOCK:
        if isinstance(source, Image.Image):
            return _resolve_pil_image(source)
        if hasattr(source, "read"):  # File-like objects have no common base class.
            return _read_content(source)
    raise UnusableImageError(
        "give a path, bytes, an open binary file, a PIL image, or a uint8 array or tensor, not "
        f"{type(source).__name__}"
    )


def _to_array(tensor: Tensor) -> np.ndarray:
    is_channels_first = tensor.ndim == 3 and tensor.shape[0] in (1, 3, 4)
    if tensor.dtype != uint8 or not (is_channels_first or tensor.shape[2:] == (3,)):
        raise UnusableImageError(
            "give a uint8 tensor of shape (3, height, width) or (height, width, 3), not "
            f"{tensor.dtype} {tuple(tensor.shape)}"
        )
    return (tensor.permute(1, 2, 0).squeeze(2) if is_channels_first else tensor).cpu().numpy()


def _read_content(file: IO[bytes]) -> bytes:
    """Read a file from its start, and restore its position."""
    message = "give a file that is open in binary mode and can seek, or give its bytes"
    try:
        position = file.tell()
        file.seek(0)
        content = file.read()
        file.seek(position)
    except (AttributeError, OSError, ValueError) as error:
        raise UnusableImageError(message) from error
    if not isinstance(content, bytes):
        raise UnusableImageError(message)
    return content


def _resolve_pil_image(image: Image.Image) -> bytes | Image.Image:
    """Return the file content of an image that was only opened, so that it decodes as by path."""
    require_supported_size(*image.size)
    if not isinstance(image, ImageFile.ImageFile):
        return image
    if image.fp is None:  # It was either loaded or closed.
        try:
            image.load()
        except (AssertionError, AttributeError, ValueError) as error:
            raise UnusableImageError("its file was closed before the image was loaded") from error
        return image
    # A TIFF can keep its file after loading, but is then no longer read-only.
    if image.readonly and image.tell() == 0 and image.format in _REREAD_FORMATS:
        content = _read_content(image.fp)
        if not _is_drafted(image, content):
            return content
    image.load()
    return image


def _is_drafted(image: Image.Image, content: bytes) -> bool:
    """Return whether the caller changed a JPEG's size or mode with ``Image.draft``."""
    if image.format not in JPEG_FORMATS:
        return False
    original = Image.open(io.BytesIO(content), formats=["JPEG"])
    return original.size != image.size or original.mode != image.mode
