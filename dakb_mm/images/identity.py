"""The digests and perceptual hashes that identify an image.

Checkpoints store perceptual hashes, so their format is fixed. A hash is 400 characters of base64.
It encodes a version byte, the EXIF orientation, the width and height (little-endian, 16 bits each),
and then the image in its stored orientation, in JPEG's YCbCr: 14 x 14 luma cells, and 7 x 7 cells
of each chroma plane.
"""

import base64
import hashlib
import os
import re
import struct
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from .color import get_srgb_transform, to_rgb
from .decoding import LoadedImage, get_reduction_factor, load_image
from .sources import ImageSource, UnusableImageError, resolve_source, wrap_read_errors

GRID_SIDE = 14
# The shorter side that an image keeps when it is decoded for hashing.
HASH_INPUT_SIDE = 8 * GRID_SIDE
_HASH_VERSION = 1
_HASH_HEADER = struct.Struct("<BBHH")
_HASH_PATTERN = re.compile("[A-Za-z0-9+/]{400}")


class ImageIdentity(NamedTuple):
    """What a checkpoint stores to recognize an image. An unknown field is empty.

    Checkpoints store the fields by position, so their order is fixed.

    Attributes:
        digest: The digest of the file's bytes, or of the pixels if the image has no file.
        perceptual_hash: The perceptual hash, with any ICC profile ignored.
        pixels: The digest of the decoded pixels, which does not depend on the file's metadata.
        srgb_perceptual_hash: The perceptual hash in sRGB, if the image has another ICC profile.
    """

    digest: str
    perceptual_hash: str = ""
    pixels: str = ""
    srgb_perceptual_hash: str = ""


def compute_short_digest(content: bytes) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of ``content``."""
    return hashlib.sha256(content).hexdigest()[:16]


def inspect_source(source: ImageSource) -> tuple[ImageIdentity, str]:
    """Decode a source and compute its identity.

    Returns:
        The identity, and the reason that the source is unusable, which is empty if it is usable.
    """
    # An unreadable source is identified by its path.
    path = os.fsencode(source) if isinstance(source, str | os.PathLike) else b""
    digest = compute_short_digest(path)
    try:
        with wrap_read_errors():
            resolved = resolve_source(source)
            content = resolved.read_bytes() if isinstance(resolved, Path) else resolved
            if isinstance(content, bytes):
                digest = compute_short_digest(content)
            loaded = load_image(content, HASH_INPUT_SIDE)
            rgb = loaded._replace(image=to_rgb(loaded.image))
            pixels = compute_short_digest(repr(loaded.full_size).encode() + rgb.image.tobytes())
            perceptual_hash = _compute_perceptual_hash(rgb, srgb=False)
            has_profile = get_srgb_transform(loaded.image) is not None
            srgb_hash = _compute_perceptual_hash(loaded, srgb=True) if has_profile else ""
    except UnusableImageError as error:
        return ImageIdentity(digest), str(error)
    if not isinstance(content, bytes):
        digest = compute_short_digest(f"{pixels} {loaded.orientation} {srgb_hash}".encode())
    return ImageIdentity(digest, perceptual_hash, pixels, srgb_hash), ""


def parse_perceptual_hash(text: str) -> tuple[list[int], bytes] | None:
    """Return a hash's ``[width, height]`` and cells, or None if it has an unknown format."""
    if not _HASH_PATTERN.fullmatch(text):
        return None
    content = base64.b64decode(text)
    version, _, *size = _HASH_HEADER.unpack_from(content)
    return (size, content[_HASH_HEADER.size :]) if version == _HASH_VERSION else None


def _compute_perceptual_hash(loaded: LoadedImage, srgb: bool) -> str:
    width, height = loaded.full_size
    factor = get_reduction_factor(loaded.full_size, HASH_INPUT_SIDE)
    box = (0, 0, width / factor, height / factor)
    image = loaded.to_reduced_rgb(HASH_INPUT_SIDE, srgb)
    grid = image.resize((GRID_SIDE, GRID_SIDE), Image.Resampling.BILINEAR, box)
    luma, blue, red = grid.convert("YCbCr").split()
    stored_size = (min(width, 0xFFFF), min(height, 0xFFFF))
    header = _HASH_HEADER.pack(_HASH_VERSION, loaded.orientation, *stored_size)
    cells = luma.tobytes() + blue.reduce(2).tobytes() + red.reduce(2).tobytes()
    return base64.b64encode(header + cells).decode()
