"""Attention weights: the two gates of dual attention, and a transformer's class attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .precision import disable_autocast, promote_to_float32

# Bounds the derivative of `weights ** power` at a patch with zero attention.
_MIN_ATTENTION_WEIGHT = 1e-8


def compute_channel_gate(features: Tensor, squeeze_weight: Tensor, expand_weight: Tensor) -> Tensor:
    """Compute DAKB's channel gate (Zhu et al. 2022).

    Each channel's spatial mean and maximum pass through one shared pair of 1x1 convolutions.

    Args:
        features: ``(B, d, h, w)``.
        squeeze_weight: ``(hidden, d, 1, 1)``.
        expand_weight: ``(d, hidden, 1, 1)``.

    Returns:
        ``(B, d, 1, 1)``, between 0 and 1.
    """
    mean = features.mean((2, 3), keepdim=True)
    maximum = features.amax((2, 3), keepdim=True)
    hidden = F.conv2d(torch.cat([mean, maximum], dim=3), squeeze_weight).relu()
    return F.conv2d(hidden, expand_weight).sum(3, keepdim=True).sigmoid()


def compute_spatial_gate(features: Tensor, weight: Tensor) -> Tensor:
    """Compute DAKB's spatial gate (Zhu et al. 2022).

    It convolves the sum of each position's channel mean and maximum. CBAM concatenates them.

    Args:
        features: ``(B, d, h, w)``.
        weight: ``(1, 1, 3, 3)``.

    Returns:
        ``(B, 1, h, w)``, between 0 and 1.
    """
    pooled = features.mean(1, keepdim=True) + features.amax(1, keepdim=True)
    return F.conv2d(pooled, weight, padding=1).sigmoid()


def compute_class_attention(
    query: Tensor, key: Tensor, patch_count: int, bias: Tensor | None = None
) -> Tensor:
    """Compute the first token's attention to the patch tokens, averaged over the heads.

    Each head's softmax covers only the patches, so that a head that attends mostly to register
    tokens has the same weight as any other.

    Args:
        query, key: ``(B, heads, tokens, head_dim)``.
        patch_count: The number of patch tokens, which are the last tokens.
        bias: The block's additive attention bias, ``(..., tokens, tokens)``.

    Returns:
        ``(B, patch_count)`` with a mean of 1, in float32 or wider.
    """
    with disable_autocast(query):
        class_query = promote_to_float32(query[:, :, :1])
        patch_keys = promote_to_float32(key[:, :, -patch_count:])
        logits = (class_query @ patch_keys.mT) * query.shape[-1] ** -0.5
        if bias is not None:
            logits = logits + bias[..., :1, -patch_count:]
        return logits.softmax(-1).mean((1, 2)) * patch_count


def apply_spatial_weights(feature_map: Tensor, weights: Tensor, power: float = 0.5) -> Tensor:
    """Multiply a ``(B, C, h, w)`` map by ``weights ** power``, for ``(B, 1, h, w)`` weights."""
    gain = promote_to_float32(weights).clamp_min(_MIN_ATTENTION_WEIGHT) ** power
    return feature_map * gain.to(feature_map.dtype)
