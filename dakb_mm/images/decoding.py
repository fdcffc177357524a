"""The image decoder: Pillow, with pi-heif for HEIC and OpenCV for high bit depths."""

import io
from pathlib import Path
from typing import IO, NamedTuple

import cv2
import numpy as np
import pi_heif
from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from .color import to_8_bit_image, to_rgb, to_srgb
from .sources import (
    JPEG_FORMATS,
    PILLOW_FORMATS,
    SHARED_SOURCE_LOCK,
    ImageSource,
    inherit_pixel_limit,
    require_supported_size,
    resolve_source,
    wrap_read_errors,
)

# By EXIF orientation. ImageOps.exif_transpose also rewrites the tags, and fails on malformed ones.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
ORIENTATIONS = (1, *_TRANSPOSES)

# The bit depth and color type in a PNG's IHDR chunk: 16-bit RGB, gray with alpha, and RGBA.
_PNG_PIXEL_FORMAT = slice(24, 26)
_PNG_16_BIT_COLOR = (b"\x10\x02", b"\x10\x04", b"\x10\x06")
_TIFF_BYTE_ORDERS = (b"II", b"MM")
_BIGTIFF_VERSION = 43
_TIFF_RGB = 2


class LoadedImage(NamedTuple):
    """An image in its stored mode and orientation.

    Attributes:
        image: The pixels. A JPEG may already be reduced.
        full_size: The ``(width, height)`` before any reduction.
        orientation: The EXIF orientation, from 1 to 8, which has not been applied.
    """

    image: Image.Image
    full_size: tuple[int, int]
    orientation: int

    def to_reduced_rgb(self, shorter_side: int | None, srgb: bool) -> Image.Image:
        """Convert to RGB and reduce. The arguments are those of ``decode_image``."""
        image = to_srgb(self.image) if srgb else to_rgb(self.image)
        factor = get_reduction_factor(self.full_size, shorter_side)
        if factor > 1 and image.size == self.full_size:
            return image.reduce(factor)  # The same block means as JPEG's DCT scaling.
        return image


def decode_image(
    source: ImageSource, shorter_side: int | None = None, srgb: bool = True
) -> np.ndarray:
    """Decode an image to 8-bit RGB, and apply its EXIF orientation.

    Args:
        source: A path, bytes, a binary file, a PIL image, or a uint8 array or tensor.
        shorter_side: Reduce by a factor of 2, 4 or 8, if the shorter side keeps this many pixels.
        srgb: Convert from an embedded ICC profile to sRGB. If False, the profile is ignored.

    Returns:
        A writable uint8 array of shape ``(height, width, 3)``.

    Raises:
        UnusableImageError: The source is missing, damaged, too large or of an unsupported type.
    """
    with wrap_read_errors():
        loaded = load_image(source, shorter_side)
        image = loaded.to_reduced_rgb(shorter_side, srgb)
        return np.array(apply_orientation(image, loaded.orientation))


def load_image(source: ImageSource, shorter_side: int | None) -> LoadedImage:
    """Load a source without converting it. Only a JPEG file is reduced to ``shorter_side``."""
    inherit_pixel_limit()
    resolved = resolve_source(source)
    if isinstance(resolved, Image.Image):
        with SHARED_SOURCE_LOCK:
            return LoadedImage(resolved, resolved.size, _read_orientation(resolved))
    with resolved.open("rb") if isinstance(resolved, Path) else io.BytesIO(resolved) as file:
        image, full_size = _read_file(file, shorter_side)
        return LoadedImage(image, full_size, _read_orientation(image))


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Rotate or mirror an image as an EXIF orientation specifies."""
    return image.transpose(_TRANSPOSES[orientation]) if orientation in _TRANSPOSES else image


def get_reduction_factor(size: tuple[int, int], shorter_side: int | None) -> int:
    """Return the largest JPEG scaling factor that leaves at least ``shorter_side`` pixels."""
    if not shorter_side:
        return 1
    return next((factor for factor in (8, 4, 2) if min(size) >= factor * shorter_side), 1)


def _read_orientation(image: Image.Image) -> int:
    try:
        orientation = int(image.getexif().get(Tag.Orientation, 1))
    except Exception:  # The pixels are usable even if the tags are malformed.
        return 1
    return orientation if orientation in _TRANSPOSES else 1


def _read_file(file: IO[bytes], shorter_side: int | None) -> tuple[Image.Image, tuple[int, int]]:
    """Return the loaded image and its full size."""
    header = file.read(32)
    file.seek(0)
    # Both pi-heif and Pillow's AVIF plugin accept a file with a generic container brand.
    if b"avif" not in header and pi_heif.is_supported(header):
        heif = pi_heif.open_heif(file)
        require_supported_size(*heif.size)
        image = heif.to_pillow()
        return image, image.size
    if header.startswith(_TIFF_BYTE_ORDERS):
        tags = _read_tiff_tags(file, header)
        require_supported_size(tags[Tag.ImageWidth], tags[Tag.ImageLength])
        if _is_high_depth_tiff(tags):
            image = _read_with_opencv(file)
            image.info["icc_profile"] = tags.get(Tag.InterColorProfile)
            return image, image.size

    opened, full_size = _read_with_pillow(file, shorter_side)
    is_16_bit = opened.format == "PNG" and header[_PNG_PIXEL_FORMAT] in _PNG_16_BIT_COLOR
    # Pillow keeps the top 8 of 16 bits, which is too few if the data has 14 bits or fewer.
    if is_16_bit and np.asarray(opened)[..., :3].max() < 64:
        image = _read_with_opencv(file)
        image.info = {key: value for key, value in opened.info.items() if key != "transparency"}
        return image, full_size
    return opened, full_size


def _read_with_pillow(
    file: IO[bytes], shorter_side: int | None
) -> tuple[Image.Image, tuple[int, int]]:
    image = Image.open(file, formats=PILLOW_FORMATS)
    width, height = image.size
    require_supported_size(width, height)
    is_jpeg = image.format in JPEG_FORMATS
    factor = get_reduction_factor(image.size, shorter_side)
    if is_jpeg and factor > 1:
        image.draft(None, (width // factor, height // factor))
    try:
        image.load()
    except RuntimeError as error:
        # Pillow 13 limits an AVIF frame to half of MAX_IMAGE_PIXELS, and raises a generic error.
        limit = Image.MAX_IMAGE_PIXELS
        if image.format == "AVIF" and limit and width * height > limit // 2:
            raise Image.DecompressionBombError from error
        raise
    return image, (width, height) if is_jpeg else image.size


def _read_tiff_tags(file: IO[bytes], header: bytes) -> ImageFileDirectory_v2:
    tags = ImageFileDirectory_v2(header[:16] if header[2] == _BIGTIFF_VERSION else header[:8])
    file.seek(tags.next)
    tags.load(file)
    return tags


def _is_high_depth_tiff(tags: ImageFileDirectory_v2) -> bool:
    """Detect RGB of over 8 bits, which Pillow truncates, and 64-bit values, which it rejects."""
    bits = tags.get(Tag.BitsPerSample, (1,))[0]
    return bits == 64 or (bits > 8 and tags.get(Tag.PhotometricInterpretation) == _TIFF_RGB)


def _read_with_opencv(file: IO[bytes]) -> Image.Image:
    file.seek(0)
    values = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("OpenCV cannot decode the file")
    if values.ndim == 2:
        return to_8_bit_image(values, None)
    return to_8_bit_image(values[..., 2::-1], values[..., 3] if values.shape[2] == 4 else None)
