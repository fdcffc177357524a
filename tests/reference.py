"""The formulas of docs/ for one image, in NumPy float64. It shares no code with dakb_mm."""

import numpy as np
from scipy import linalg, signal
from scipy.special import expit


def compute_matrix_power(matrix, alpha=0.5, eps=1e-3):
    """P (P^2 + e^2 I)^((alpha - 1) / 2), by Schur-Pade instead of an eigendecomposition."""
    shifted = matrix @ matrix + (eps * linalg.norm(matrix)) ** 2 * np.eye(len(matrix))
    return matrix @ linalg.fractional_matrix_power(shifted, (alpha - 1) / 2).real


def compute_descriptor(
    features, kernel="sigmoid", theta=1.0, gamma=-0.01, alpha=0.5, normalize="channel", degree=2
):
    rows = features.reshape(len(features), -1)
    if normalize == "channel":
        rows = np.array([row / linalg.norm(row) if row.any() else row for row in rows])
    else:
        rows = rows * np.sqrt(len(rows)) / linalg.norm(rows)
    kernel_function = {
        "linear": np.dot,
        "sigmoid": lambda a, b: np.tanh(theta * a.dot(b) + gamma),
        "polynomial": lambda a, b: (theta * a.dot(b) + gamma) ** degree,
        "rbf": lambda a, b: np.exp(-theta * linalg.norm(a - b) ** 2),
    }[kernel]
    matrix = np.array([[kernel_function(a, b) for b in rows] for a in rows])
    values = np.concatenate([row[i:] for i, row in enumerate(compute_matrix_power(matrix, alpha))])
    return values / linalg.norm(values)


def _get_position_vectors(features):
    """Each position's vector, scaled so that the mean channel has squared norm 1."""
    return features.reshape(len(features), -1).T * np.sqrt(len(features)) / linalg.norm(features)


def _apply_sqrt_and_normalize(values):
    rooted = values / np.sqrt(abs(values) + 1e-6)
    return rooted / linalg.norm(rooted)


def compute_full_bilinear(features, improved):
    """All d x d values, as the papers keep them."""
    matrix = sum(np.outer(x, x) for x in _get_position_vectors(features))
    return _apply_sqrt_and_normalize(compute_matrix_power(matrix) if improved else matrix)


def compute_isqrt_cov(features):
    """Five Newton-Schulz steps, applied to each eigenvalue."""
    values, vectors = linalg.eigh(np.cov(features.reshape(len(features), -1)))
    root = values / values.sum()
    inverse = 1
    for _ in range(5):
        factor = (3 - root * inverse) / 2
        root = root * factor
        inverse = inverse * factor
    triangle = (vectors * root @ vectors.T)[np.triu_indices(len(root))]
    return triangle / linalg.norm(triangle)


def _compute_sketch_power(x, bins, signs, size):
    """Count sketches, circularly convolved."""
    result = np.eye(size)[0]
    for indices, sign in zip(bins, signs, strict=True):
        counts = np.bincount(indices, x * sign, size)
        result = linalg.circulant(counts) @ result
    return result


def compute_tensor_sketch(features, bins, signs, size):
    return _apply_sqrt_and_normalize(
        sum(_compute_sketch_power(x, bins, signs, size) for x in _get_position_vectors(features))
    )


def compute_random_maclaurin(features, signs):
    return _apply_sqrt_and_normalize(
        sum((signs[0] @ x) * (signs[1] @ x) for x in _get_position_vectors(features))
    )


def compute_kernel_pooling(features, bins, signs, weights, size):
    positions = _get_position_vectors(features)
    positions = positions / np.sqrt(np.mean([x.dot(x) for x in positions]))
    terms = [np.ones(1), positions.mean(0)] + [
        np.mean([_compute_sketch_power(x, bins[:order], signs[:order], size) for x in positions], 0)
        for order in range(2, len(bins) + 1)
    ]
    return _apply_sqrt_and_normalize(
        np.concatenate([w * t for w, t in zip(weights, terms, strict=True)])
    )


def apply_dual_attention(features, squeeze=None, expand=None, window=None):
    output = np.zeros_like(features)
    if squeeze is not None:
        pooled = features.mean((1, 2)), features.max((1, 2))
        gate = expit(sum(expand @ np.maximum(squeeze @ vector, 0) for vector in pooled))
        output += features + gate[:, None, None] * features
    if window is not None:
        gate = expit(signal.correlate2d(features.mean(0) + features.max(0), window, mode="same"))
        output += features + gate * features
    return output


def apply_attention_pyramid(maps, weights):
    levels = []
    coarser = None
    for k in reversed(range(len(maps))):
        inner, layer = (f"top_down.{blocks}_blocks.{k}.0" for blocks in ("inner", "layer"))
        merged = _convolve(maps[k], weights[f"{inner}.weight"], weights[f"{inner}.bias"])
        if coarser is not None:
            rows, columns = (
                np.arange(merged.shape[i]) * coarser.shape[i] // merged.shape[i] for i in (1, 2)
            )
            merged += coarser[:, rows][:, :, columns]
        coarser = merged
        levels.insert(0, _convolve(merged, weights[f"{layer}.weight"], weights[f"{layer}.bias"]))
    gates = []
    for k, level in enumerate(levels):
        squeezed = np.maximum(weights[f"gates.{k}.0.weight"] @ level.mean((1, 2)), 0)
        gates.append(np.mean([expit(weights[f"gates.{k}.2.weight"] @ squeezed), *gates[-1:]], 0))
    return [level * gate[:, None, None] for level, gate in zip(levels, gates, strict=True)]


def _convolve(features, kernels, biases):
    return np.array(
        [
            bias
            + sum(signal.correlate2d(x, w, "same") for x, w in zip(features, kernel, strict=True))
            for kernel, bias in zip(kernels, biases, strict=True)
        ]
    )


def apply_attention_lstm(levels, weights):
    hidden = cell = np.zeros(weights["lstm.weight_hh"].shape[1])
    from_level, from_hidden = np.hsplit(weights["gate.weight"], [len(levels[0])])
    states = []
    for level in levels:
        attended = level * expit(from_level @ level + from_hidden @ hidden + weights["gate.bias"])
        preactivation = weights["lstm.weight_ih"] @ attended + weights["lstm.weight_hh"] @ hidden
        preactivation += weights["lstm.bias_ih"] + weights["lstm.bias_hh"]
        input_gate, forget_gate, candidate, output_gate = np.split(preactivation, 4)
        cell = expit(forget_gate) * cell + expit(input_gate) * np.tanh(candidate)
        hidden = expit(output_gate) * np.tanh(cell)
        states.append(hidden)
    concatenated = np.concatenate(states)
    return (concatenated - concatenated.mean()) / np.sqrt(concatenated.var() + 1e-5)


def estimate_gradient(function, point, step=1e-6):
    """Central differences of a scalar function."""
    result = np.zeros_like(point)
    for index in np.ndindex(point.shape):
        offset = np.zeros_like(point)
        offset[index] = step
        result[index] = (function(point + offset) - function(point - offset)) / (2 * step)
    return result
