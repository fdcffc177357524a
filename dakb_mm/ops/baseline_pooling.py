"""The second-order pooling methods that DAKB is compared with, exact and sketched."""

import math

import torch
from torch import Tensor

from ..utils.errors import require_choice
from .pooling import build_triangle_index, extract_upper_triangle, normalize_features, normalize_l2
from .power import matrix_power
from .precision import disable_autocast, promote_to_float32

BILINEAR_METHODS = ("bcnn", "improved", "isqrt")
# Bounds the square root's derivative at zero, where many products of ReLU features lie.
_SQRT_SMOOTHING = 1e-6


def _apply_signed_sqrt(values: Tensor) -> Tensor:
    return values * (values.abs() + _SQRT_SMOOTHING).rsqrt()


def _flatten_and_scale(feature_map: Tensor) -> Tensor:
    """Return ``(B, d, h w)``, scaled per image so that ``_SQRT_SMOOTHING`` is relative."""
    return normalize_features(promote_to_float32(feature_map).flatten(2), "global")


def bilinear_pool(
    feature_map: Tensor, method: str = "bcnn", triangle: Tensor | None = None, solver: str = "auto"
) -> Tensor:
    """Pool a feature map X into the normalised upper triangle of ``X X^T``.

    Args:
        feature_map: ``(B, d, h, w)``.
        method: ``'bcnn'`` takes the signed square root of each entry (Lin et al. 2015).
            ``'improved'`` takes the matrix square root first (Lin and Maji 2017). ``'isqrt'``
            runs five Newton-Schulz steps on the covariance (Li et al. 2018).
        triangle: A precomputed ``build_triangle_index(d)``.
        solver: The ``matrix_power`` solver for ``'improved'``.

    Returns:
        L2-normalised descriptors, ``(B, d (d + 1) / 2)``.
    """
    require_choice("method", method, BILINEAR_METHODS)
    channels = feature_map.shape[1]
    if triangle is None:
        triangle = build_triangle_index(channels, feature_map.device)
    with disable_autocast(feature_map):
        features = _flatten_and_scale(feature_map)
        if method == "isqrt":
            centered = features - features.mean(-1, keepdim=True)
            root = matrix_power(centered @ centered.mT, solver="newton_schulz")
            return normalize_l2(extract_upper_triangle(root, triangle))
        gram = features @ features.mT
    if method == "improved":
        gram = matrix_power(gram, solver=solver)
    # These papers keep the full matrix. This weight gives the triangle the same inner products.
    is_diagonal = triangle % (channels + 1) == 0
    weight = torch.where(is_diagonal, gram.new_ones(()), math.sqrt(2))
    return normalize_l2(_apply_signed_sqrt(extract_upper_triangle(gram, triangle)) * weight)


def tensor_sketch_pool(feature_map: Tensor, bins: Tensor, signs: Tensor, size: int) -> Tensor:
    """Approximate bilinear pooling with Tensor Sketch (Gao et al. 2016).

    The sketch is linear in ``X X^T``, so hashing that matrix replaces three FFTs per position.

    Args:
        feature_map: ``(B, d, h, w)``.
        bins: ``(2, d)`` hash indices below ``size``.
        signs: ``(2, d)``, each 1 or -1.
        size: The descriptor length.

    Returns:
        L2-normalised descriptors, ``(B, size)``.
    """
    with disable_autocast(feature_map):
        features = _flatten_and_scale(feature_map)
        products = (features @ features.mT * signs[0].outer(signs[1])).flatten(1)
        indices = ((bins[0, :, None] + bins[1]) % size).flatten().expand_as(products)
        sketch = products.new_zeros(products.shape[0], size).scatter_add(1, indices, products)
        return normalize_l2(_apply_signed_sqrt(sketch))


def random_maclaurin_pool(feature_map: Tensor, signs: Tensor) -> Tensor:
    """Approximate bilinear pooling with Random Maclaurin features (Gao et al. 2016).

    Args:
        feature_map: ``(B, d, h, w)``.
        signs: ``(2, size, d)``, each 1 or -1.

    Returns:
        L2-normalised descriptors, ``(B, size)``.
    """
    with disable_autocast(feature_map):
        features = _flatten_and_scale(feature_map)
        left_signs, right_signs = signs.to(features.dtype)
        sketch = (left_signs @ (features @ features.mT) * right_signs).sum(-1)
        return normalize_l2(_apply_signed_sqrt(sketch))


def taylor_pool(
    feature_map: Tensor, bins: Tensor, signs: Tensor, weights: Tensor, size: int
) -> Tensor:
    """Concatenate a constant, the mean and a sketch of each higher order (Cui et al. 2017).

    Args:
        feature_map: ``(B, d, h, w)``. It is scaled to a mean squared norm of 1 per position.
        bins: ``(order, d)`` hash indices below ``size``.
        signs: ``(order, d)``, each 1 or -1.
        weights: ``(order + 1,)``, one for each order from 0.
        size: The length of each sketch.

    Returns:
        L2-normalised descriptors, ``(B, 1 + d + (order - 1) size)``.
    """
    with disable_autocast(feature_map):
        features = _flatten_and_scale(feature_map).mT
        features = features * (features.shape[1] / features.shape[2]) ** 0.5
        zeros = features.new_zeros(*features.shape[:2], size)
        terms = [features.new_ones(features.shape[0], 1), features.mean(1)]
        product = None
        for indices, sign in zip(bins, signs, strict=True):
            count_sketch = zeros.scatter_add(2, indices.expand_as(features), features * sign)
            spectrum = torch.fft.rfft(count_sketch)
            if product is not None:
                spectrum = spectrum * product
                terms.append(torch.fft.irfft(spectrum.mean(1), size))
            product = spectrum
        weighted = [weight * term for weight, term in zip(weights, terms, strict=True)]
        return normalize_l2(_apply_signed_sqrt(torch.cat(weighted, dim=1)))
