"""Registered necks."""

from .attention_pyramid import AttentionPyramid
from .attention_weighting import AttentionWeighting
from .class_token import ClassToken
from .dual_attention import DualAttention
from .kernel_bilinear_pooling import KernelBilinearPooling

__all__ = [
    "AttentionPyramid",
    "AttentionWeighting",
    "ClassToken",
    "DualAttention",
    "KernelBilinearPooling",
]
