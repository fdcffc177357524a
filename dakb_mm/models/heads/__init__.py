"""Registered heads."""

from .attention_lstm_head import AttentionLSTMHead
from .base_heads import PoolingHead
from .baseline_heads import BilinearHead, CompactBilinearHead, KernelPoolingHead
from .kernel_bilinear_head import KernelBilinearHead

__all__ = [
    "AttentionLSTMHead",
    "BilinearHead",
    "CompactBilinearHead",
    "KernelBilinearHead",
    "KernelPoolingHead",
    "PoolingHead",
]
