"""The feature extractor of a frozen network, and its cache."""

from .batching import compute_batched, iterate_batched
from .extractor import FeatureExtractor
from .fingerprint import compute_fingerprint
from .views import Views, find_cache_obstacle

__all__ = [
    "FeatureExtractor",
    "Views",
    "compute_batched",
    "compute_fingerprint",
    "find_cache_obstacle",
    "iterate_batched",
]
