"""Duplicate detection. Perceptual hashes propose candidates, and digests or pixels verify them."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet

from .color import get_srgb_transform
from .decoding import (
    ORIENTATIONS,
    LoadedImage,
    apply_orientation,
    get_reduction_factor,
    load_image,
)
from .similarity import MAX_VERSIONS, group_indices, group_similar_images
from .sources import ImageSource, wrap_read_errors
from .table import ImageRecord, inspect_images, map_in_threads

# Thumbnails of this side are detailed enough to rank images with matching perceptual hashes.
_THUMBNAIL_SIDE = 32
# Larger images are reduced by a factor of 2, 4 or 8, to at least this shorter side.
_VERIFICATION_SIDE = 768
_LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF", "HEIF", "JPEG2000")

# Tolerances for a duplicate's pixels, in levels of 255. docs/images.md has the measured errors.
_BLUR_WINDOW = (4, 4)
_COMPRESSION_ERROR = np.array([14, 28, 28], np.float32)
_CONTRAST_FRACTION = 0.15
_RESIZED_CONTRAST_FRACTION = 0.3
_SAME_ENCODING_MAX_MEAN_ERROR = 0.2
_SAME_ENCODING_TOLERANCE_SCALE = 0.4


class _ComparedImage(NamedTuple):
    """An image prepared for pixel verification.

    Attributes:
        loaded: The decoded image.
        encoding: Equal for two files of the same size that were saved with the same settings.
        is_lossy: Whether the file format uses lossy compression.
        thumbnail: ``(32, 32)`` float32 luma.
    """

    loaded: LoadedImage
    encoding: tuple
    is_lossy: bool
    thumbnail: np.ndarray


def group_duplicates(records: Sequence[ImageRecord]) -> list[int]:
    """Return, for each record, the index of the first record that is verified to be its image."""
    first_indices = list(range(len(records)))
    for duplicate, original in sorted(_find_duplicates(records, reference_count=None).items()):
        first_indices[duplicate] = first_indices[original]
    return first_indices


def find_originals(
    records: Sequence[ImageRecord], references: Sequence[ImageRecord]
) -> list[ImageRecord | None]:
    """Return, for each record, a reference that is verified to be the same image, or None."""
    if not records or not references:
        return [None] * len(records)
    originals = _find_duplicates([*references, *records], len(references))
    indices = range(len(references), len(references) + len(records))
    return [references[originals[index]] if index in originals else None for index in indices]


def group_related_images(records: Sequence[ImageRecord]) -> list[int]:
    """Group the records that must stay on the same side of a training and evaluation split.

    Those are the records with the same ``group``, verified duplicates, and up to ``MAX_VERSIONS``
    similar images of one class.

    Returns:
        A group ID for each record.
    """
    related = group_indices(record.group or index for index, record in enumerate(records))
    for cluster in group_indices(group_similar_images(inspect_images(records))):
        members = [records[index] for index in cluster]
        if len(cluster) <= MAX_VERSIONS and len({record.label for record in members}) == 1:
            related.append(cluster)
        else:
            pairs = zip(cluster, group_duplicates(members), strict=True)
            related += [[index, cluster[first]] for index, first in pairs]
    groups = DisjointSet(range(len(records)))
    for first, *others in related:
        for other in others:
            groups.merge(first, other)
    return [groups[index] for index in range(len(records))]


def verify_duplicate(first_source: ImageSource, second_source: ImageSource) -> bool:
    """Return whether reorienting, resizing and re-encoding explain every pixel difference."""
    first = _load_for_comparison(first_source, _VERIFICATION_SIDE)
    second = _load_for_comparison(second_source, _VERIFICATION_SIDE)
    distances = np.square(_stack_orientations(second.thumbnail) - first.thumbnail.ravel()).sum(1)
    # A symmetric scene fits several orientations about equally, which is no evidence for any.
    orientation = ORIENTATIONS[distances.argmin()] if 4 * distances.min() < distances[0] else 1
    has_profile = any(get_srgb_transform(image.loaded.image) for image in (first, second))
    # A duplicate may have been converted to sRGB, or may only have lost its ICC profile.
    return any(_match_pixels(first, second, orientation, srgb) for srgb in {False, has_profile})


def _find_duplicates(records: Sequence[ImageRecord], reference_count: int | None) -> dict[int, int]:
    """Map the index of each duplicate to that of an earlier record of the same image.

    If ``reference_count`` is not None, only that many leading records can be originals.
    """
    identities = inspect_images(records)
    originals: dict[int, int] = {}
    index_by_digest: dict[str, int] = {}
    for index, identity in enumerate(identities):
        digests = [digest for digest in (identity.digest, identity.pixels) if digest]
        matches = [index_by_digest[digest] for digest in digests if digest in index_by_digest]
        if matches:
            originals[index] = matches[0]
        elif reference_count is None or index < reference_count:
            index_by_digest |= dict.fromkeys(digests, index)

    clusters = []
    for similar in group_indices(group_similar_images(identities)):
        rest = [index for index in similar if index not in originals]
        if len(rest) > 1 and (reference_count is None or rest[0] < reference_count <= rest[-1]):
            clusters.append([index for index in rest if records[index].has_pixels])
    sources = [records[index].source for cluster in clusters for index in cluster]
    thumbnails = iter(map_in_threads(_load_thumbnail, sources, "Reading similar images"))
    candidates = []
    for cluster in clusters:
        candidates += _rank_originals(cluster, [next(thumbnails) for _ in cluster], reference_count)

    def verify_candidate(candidate: list[int]) -> bool:
        query, nearest, *runners_up = (records[index].source for index in candidate)
        # An image that matches two different images is a verified duplicate of neither.
        return verify_duplicate(query, nearest) and not any(
            verify_duplicate(query, other) and not verify_duplicate(nearest, other)
            for other in runners_up
        )

    results = map_in_threads(verify_candidate, candidates, "Comparing similar images")
    for (index, original, *_), is_verified in zip(candidates, results, strict=True):
        if is_verified:
            originals[index] = original
    return originals


def _rank_originals(
    cluster: list[int], thumbnails: list[np.ndarray], reference_count: int | None
) -> list[list[int]]:
    """List each possible duplicate's index, followed by its one or two nearest earlier records."""
    original_count = len(cluster)
    first_query = 1
    if reference_count is not None:
        original_count = int(np.searchsorted(cluster, reference_count))
        first_query = original_count
    if len(cluster) < 2 or original_count == 0:
        return []
    center = np.mean([_stack_orientations(image).mean(0) for image in thumbnails[:16]], axis=0)
    points = np.stack(thumbnails).reshape(len(cluster), -1) - center  # Preserves float32 precision.
    squared_norms = np.square(points).sum(1)
    candidates = []
    for query in range(first_query, len(cluster)):
        end = min(query, original_count)
        products = (points[:end] @ (_stack_orientations(thumbnails[query]) - center).T).max(1)
        nearest = np.argsort(squared_norms[:end] - 2 * products, kind="stable")[:2]
        candidates.append([cluster[query], *(cluster[index] for index in nearest)])
    return candidates


def _stack_orientations(thumbnail: np.ndarray) -> np.ndarray:
    """Return ``(8, pixels)``: the flattened thumbnail in each of ``ORIENTATIONS``."""
    image = Image.fromarray(thumbnail)
    reoriented = [apply_orientation(image, orientation) for orientation in ORIENTATIONS]
    return np.stack([np.asarray(version).ravel() for version in reoriented])


def _load_thumbnail(source: ImageSource) -> np.ndarray:
    return _load_for_comparison(source, 8 * _THUMBNAIL_SIDE).thumbnail


@wrap_read_errors()
def _load_for_comparison(source: ImageSource, shorter_side: int) -> _ComparedImage:
    loaded = load_image(source, shorter_side)
    image = loaded.image
    file_format = image.format or ("HEIF" if "primary" in image.info else None)
    is_lossy = file_format in _LOSSY_FORMATS
    # Only a JPEG image has quantization tables.
    quality = (file_format, getattr(image, "quantization", None)) if is_lossy else None
    encoding = (quality, image.mode == "P", sorted(loaded.full_size), get_srgb_transform(image))
    luma = loaded.to_reduced_rgb(shorter_side, srgb=True).convert("L").convert("F")
    thumbnail = luma.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    return _ComparedImage(loaded, encoding, is_lossy, np.asarray(thumbnail))


def _match_pixels(
    first: _ComparedImage, second: _ComparedImage, orientation: int, srgb: bool
) -> bool:
    """Compare two images within the tolerances, after applying ``orientation`` to ``second``."""
    first_image = _resample_to_full_extent(first.loaded, srgb)
    second_image = apply_orientation(_resample_to_full_extent(second.loaded, srgb), orientation)
    size = (
        min(first_image.width, second_image.width),
        min(first_image.height, second_image.height),
    )
    pixels = _resize_to_ycbcr(first_image, size)
    other_pixels = _resize_to_ycbcr(second_image, size)
    # Re-encoding with the same settings changes almost nothing, so any difference is sensor noise.
    # This distinguishes two captures of an unchanged scene.
    is_same_encoding = first.encoding == second.encoding
    is_unreduced = max(size) == max(first.loaded.full_size)
    if is_same_encoding and not first.is_lossy and (orientation == 1 or is_unreduced):
        return np.array_equal(pixels, other_pixels)
    # Compression and resizing cause errors near edges, but only near those that both images have.
    contrast = np.minimum(_compute_contrast(pixels), _compute_contrast(other_pixels))
    is_resized = sorted(first.loaded.full_size) != sorted(second.loaded.full_size)
    fraction = _RESIZED_CONTRAST_FRACTION if is_resized else _CONTRAST_FRACTION
    tolerance = _COMPRESSION_ERROR + np.float32(fraction) * contrast
    if is_same_encoding and orientation == 1:
        if (
            _compute_mean_error(pixels[..., 0], other_pixels[..., 0])
            > _SAME_ENCODING_MAX_MEAN_ERROR
        ):
            return False
        tolerance *= _SAME_ENCODING_TOLERANCE_SCALE
    difference = cv2.blur(np.subtract(pixels, other_pixels, dtype=np.float32), _BLUR_WINDOW)
    return bool((np.abs(difference) <= tolerance).all())


def _resample_to_full_extent(loaded: LoadedImage, srgb: bool) -> Image.Image:
    """Remove a reduced image's partial edge pixels, which would shift it when it is reoriented."""
    image = loaded.to_reduced_rgb(_VERIFICATION_SIDE, srgb)
    factor = get_reduction_factor(loaded.full_size, _VERIFICATION_SIDE)
    width, height = np.divide(loaded.full_size, factor)
    return image.resize(image.size, Image.Resampling.BILINEAR, (0, 0, width, height))


def _resize_to_ycbcr(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR).convert("YCbCr"))


def _compute_contrast(pixels: np.ndarray) -> np.ndarray:
    return cv2.morphologyEx(pixels, cv2.MORPH_GRADIENT, np.ones((7, 7), np.uint8))


def _compute_mean_error(luma: np.ndarray, other_luma: np.ndarray) -> float:
    """Weight the error by contrast, since compression can equalize two captures' flat areas."""
    weights = _compute_contrast(luma) + np.float32(1e-3)
    return float(np.average(cv2.absdiff(luma, other_luma), weights=weights))
