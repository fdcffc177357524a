"""Image decoding, image records, duplicate detection and data splits."""

from .decoding import decode_image
from .duplicates import find_originals, group_duplicates, group_related_images
from .identity import ImageIdentity
from .similarity import group_similar_images, merge_augmented_groups
from .sources import ImageSource, UnusableImageError, raise_pixel_limit
from .splitting import Exclusion, Splits, format_exclusions, split_holdout, split_images
from .table import SPLITS, ImageRecord, ImageTable, inspect_images, require_decodable_images

__all__ = [
    "SPLITS",
    "Exclusion",
    "ImageIdentity",
    "ImageRecord",
    "ImageSource",
    "ImageTable",
    "Splits",
    "UnusableImageError",
    "decode_image",
    "find_originals",
    "format_exclusions",
    "group_duplicates",
    "group_related_images",
    "group_similar_images",
    "inspect_images",
    "merge_augmented_groups",
    "raise_pixel_limit",
    "require_decodable_images",
    "split_holdout",
    "split_images",
]
