"""The closed-form ridge fit, with cross-validation, OOD detection and active learning.

Everything here is a function of arrays: it knows no model, checkpoint or MM package.
"""

from .classifier import EXACT_LIMIT, RidgeFit, fit_classifier
from .cross_validation import CrossValidationResult
from .ood_detection import OODDetector, fit_ood_detector
from .rows import Rows, map_blocks

__all__ = [
    "EXACT_LIMIT",
    "CrossValidationResult",
    "OODDetector",
    "RidgeFit",
    "Rows",
    "fit_classifier",
    "fit_ood_detector",
    "map_blocks",
]
