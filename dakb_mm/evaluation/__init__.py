"""Metrics that MMPretrain lacks."""

from .metrics.mean_class_accuracy import MeanClassAccuracy

__all__ = ["MeanClassAccuracy"]
