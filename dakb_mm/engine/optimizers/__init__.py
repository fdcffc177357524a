"""Optimizer wrappers."""

from .optim_wrapper import MixedPrecisionOptimWrapper

__all__ = ["MixedPrecisionOptimWrapper"]
