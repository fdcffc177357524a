"""Kernelized bilinear pooling, from a feature map to an L2-normalised descriptor."""

import torch
from torch import Tensor

from ..utils.errors import require_choice
from .power import matrix_power
from .precision import disable_autocast, promote_to_float32

KERNELS = ("sigmoid", "linear", "polynomial", "rbf")
NORMALIZATIONS = ("channel", "global")

# A vector with a squared norm up to this is treated as zero.
_MIN_SQUARED_NORM = 1e-12


def _divide_by_norm(values: Tensor, squared_norm: Tensor) -> Tensor:
    # F.normalize gives a zero vector a gradient of 1e12, which overflows float16. This gives 0.
    inverse_norm = squared_norm.clamp_min(_MIN_SQUARED_NORM).rsqrt()
    return values * (inverse_norm * (squared_norm > _MIN_SQUARED_NORM))


def normalize_l2(vectors: Tensor) -> Tensor:
    """Scale ``(..., D)`` vectors to norm 1. A zero vector stays zero and gets zero gradient."""
    return _divide_by_norm(vectors, vectors.square().sum(-1, keepdim=True))


def normalize_features(features: Tensor, normalize: str = "channel") -> Tensor:
    """Normalise flattened feature maps.

    Args:
        features: ``(B, d, N)``, for N positions.
        normalize: ``'channel'`` scales each channel to norm 1. ``'global'`` uses one scale per
            image, for a mean squared channel norm of 1.

    Returns:
        ``(B, d, N)``.
    """
    require_choice("normalize", normalize, NORMALIZATIONS)
    if normalize == "channel":
        return normalize_l2(features)
    return _divide_by_norm(features, features.square().sum(-1, keepdim=True).mean(-2, keepdim=True))


def compute_kernel_matrix(
    features: Tensor,
    kernel: str = "sigmoid",
    theta: float = 1.0,
    gamma: float = -0.01,
    degree: int = 2,
) -> Tensor:
    """Evaluate a kernel on every pair of channels x, y.

    Args:
        features: ``(B, d, N)``, for N positions.
        kernel: ``'sigmoid'`` is ``tanh(theta x.y + gamma)``, ``'linear'`` is ``x.y``,
            ``'polynomial'`` is ``(theta x.y + gamma)^degree``, and ``'rbf'`` is
            ``exp(-theta |x - y|^2)``.
        theta: The kernel's scale.
        gamma: The offset of the sigmoid and polynomial kernels.
        degree: The polynomial kernel's degree.

    Returns:
        ``(B, d, d)``.
    """
    require_choice("kernel", kernel, KERNELS)
    gram = features @ features.mT
    if kernel == "sigmoid":
        return torch.tanh(theta * gram + gamma)
    if kernel == "polynomial":
        return (theta * gram + gamma) ** degree
    if kernel == "rbf":
        squared_norms = gram.diagonal(0, -2, -1).unsqueeze(-1)
        return torch.exp(theta * (2 * gram - squared_norms - squared_norms.mT))
    return gram


def build_triangle_index(size: int, device: torch.device | None = None) -> Tensor:
    """Return the flat indices of a square matrix's upper triangle and diagonal, row by row."""
    rows, columns = torch.triu_indices(size, size, device=device)
    return rows * size + columns


def extract_upper_triangle(matrix: Tensor, index: Tensor | None = None) -> Tensor:
    """Flatten the upper triangle, with its diagonal, row by row.

    Args:
        matrix: ``(..., d, d)``.
        index: A precomputed ``build_triangle_index(d)``.

    Returns:
        ``(..., d (d + 1) / 2)``.
    """
    if index is None:
        index = build_triangle_index(matrix.shape[-1], matrix.device)
    return matrix.flatten(-2).index_select(-1, index)


def kernel_bilinear_pool(
    feature_map: Tensor,
    *,
    kernel: str = "sigmoid",
    theta: float = 1.0,
    gamma: float = -0.01,
    alpha: float = 0.5,
    eps: float = 1e-3,
    normalize: str = "channel",
    degree: int = 2,
    solver: str = "auto",
    triangle: Tensor | None = None,
) -> Tensor:
    """Pool a feature map into a power of its channel kernel matrix (Zhu et al. 2022).

    Args:
        feature_map: ``(B, d, h, w)``.
        kernel, theta, gamma, degree: See ``compute_kernel_matrix``.
        alpha, eps, solver: See ``matrix_power``.
        normalize: See ``normalize_features``.
        triangle: A precomputed ``build_triangle_index(d)``.

    Returns:
        The L2-normalised upper triangle, ``(B, d (d + 1) / 2)``, in float32 or wider even under
        autocast.
    """
    with disable_autocast(feature_map):
        features = normalize_features(promote_to_float32(feature_map).flatten(2), normalize)
        matrix = compute_kernel_matrix(features, kernel, theta, gamma, degree)
    # The solver reads the caller's autocast state, and always returns float32 or wider.
    power = matrix_power(matrix, alpha, eps, solver)
    return normalize_l2(extract_upper_triangle(power, triangle))


def append_first_order(descriptor: Tensor, feature_map: Tensor, fraction: float) -> Tensor:
    """Append a feature map's spatial mean to an L2-normalised descriptor.

    Args:
        descriptor: ``(B, D)``.
        feature_map: ``(B, C, h, w)``.
        fraction: The mean's fraction of the result's squared norm.

    Returns:
        ``(B, D + C)``, with norm 1.
    """
    mean = normalize_l2(promote_to_float32(feature_map).mean((2, 3)))
    return torch.cat([(1 - fraction) ** 0.5 * descriptor, fraction**0.5 * mean], dim=1)
