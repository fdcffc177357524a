"""``dakb compare``: trains several models on the same images and seeds, and tabulates them."""

from .plan import ComparisonSettings
from .runs import run_comparison
from .study import load_studies

__all__ = ["ComparisonSettings", "load_studies", "run_comparison"]
