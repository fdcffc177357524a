"""Conversion of any bit depth, color mode, ICC profile and transparency to 8-bit RGB."""

import functools
import io
import itertools

import numpy as np
from PIL import Image, ImageCms

# The value of white in a floating-point image, and in 8, 10, 12, 14 and 16 bits.
_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert to 8-bit RGB, composited on white. An opaque RGB image is returned unchanged."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        transparent_value = image.info.get("transparency")
        alpha = None if transparent_value is None else np.uint8(255) * (values != transparent_value)
        image = to_8_bit_image(values, alpha)
    if image.has_transparency_data:
        foreground = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.new("RGB", foreground.size, "white")
        image.paste(foreground, mask=foreground)
    return image if image.mode == "RGB" else image.convert("RGB")


def to_srgb(image: Image.Image) -> Image.Image:
    """Convert like ``to_rgb``, and from the embedded ICC profile to sRGB."""
    transform = get_srgb_transform(image)
    if transform is None:
        return to_rgb(image)
    values = image if image.mode == "CMYK" else to_rgb(image)
    return transform.apply(values.convert("L") if transform.input_mode == "L" else values)


def get_srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or None if the ICC profile is absent, invalid or sRGB."""
    profile = image.info.get("icc_profile")
    if not profile or not isinstance(profile, bytes):
        return None
    if image.mode.startswith(("1", "L", "I", "F")) and image.mode != "LAB":
        return _build_srgb_transform(profile, "L")
    return _build_srgb_transform(profile, "CMYK" if image.mode == "CMYK" else "RGB")


@functools.lru_cache(maxsize=32)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    srgb_profile = ImageCms.createProfile("sRGB")
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb_profile, mode, "RGB")
    except ImageCms.PyCMSError:  # The pixels are usable without the profile.
        return None
    colors = np.array([list(itertools.product(range(0, 256, 15), repeat=3))], np.uint8)
    probe = Image.fromarray(colors).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None


def to_8_bit_image(values: np.ndarray, alpha: np.ndarray | None) -> Image.Image:
    """Scale values of any numeric dtype to an 8-bit image.

    Args:
        values: ``(height, width)`` gray or ``(height, width, 3)`` RGB values.
        alpha: ``(height, width)`` opacity, or None if the image is opaque.
    """
    if alpha is None:
        return Image.fromarray(_scale_to_uint8(values))
    visible = values.copy()
    visible[alpha == 0] = 0  # Fully transparent pixels must not affect the scale.
    return Image.fromarray(np.dstack([_scale_to_uint8(visible), _scale_to_uint8(alpha)]))


def _scale_to_uint8(values: np.ndarray) -> np.ndarray:
    """Scale by the lowest white level that fits, since files seldom state their true bit depth."""
    levels = values.astype(np.float32)
    is_finite = np.isfinite(levels)
    low = float(levels.min(initial=np.inf, where=is_finite))
    high = float(levels.max(initial=-np.inf, where=is_finite))
    white = next((level for level in _WHITE_LEVELS if high <= level), _WHITE_LEVELS[-1])
    if low < high and not (low >= 0 and white / 8 <= high <= white):
        levels -= low
        levels *= 256 / (high - low)
    else:
        levels *= 256 if white == 1 else 256 / (white + 1)
    return np.nan_to_num(levels, copy=False).clip(0, 255, out=levels).astype(np.uint8)
