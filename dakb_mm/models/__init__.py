"""Registered backbones, necks, heads and classifiers.

The class names of all modules are part of the feature cache key, so renaming one invalidates it.
"""

from .backbones import TimmFeatures
from .classifiers import DAKB, FineGrainedClassifier, JoinedClassifier, RefinementClassifier
from .heads import (
    AttentionLSTMHead,
    BilinearHead,
    CompactBilinearHead,
    KernelBilinearHead,
    KernelPoolingHead,
    PoolingHead,
)
from .necks import (
    AttentionPyramid,
    AttentionWeighting,
    ClassToken,
    DualAttention,
    KernelBilinearPooling,
)

__all__ = [
    "DAKB",
    "AttentionLSTMHead",
    "AttentionPyramid",
    "AttentionWeighting",
    "BilinearHead",
    "ClassToken",
    "CompactBilinearHead",
    "DualAttention",
    "FineGrainedClassifier",
    "JoinedClassifier",
    "KernelBilinearHead",
    "KernelBilinearPooling",
    "KernelPoolingHead",
    "PoolingHead",
    "RefinementClassifier",
    "TimmFeatures",
]
