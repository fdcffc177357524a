"""Registered classifiers."""

from .fine_grained import FineGrainedClassifier
from .joined import JoinedClassifier
from .refinement import RefinementClassifier
from .timm_models import DAKB

__all__ = ["DAKB", "FineGrainedClassifier", "JoinedClassifier", "RefinementClassifier"]
