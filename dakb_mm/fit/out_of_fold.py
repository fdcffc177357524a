"""Out-of-fold logits: the ridge's cross-validated scores, and the scaling that calibrates them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special
import torch
import torch.nn.functional as F
from threadpoolctl import ThreadpoolController
from torch import Tensor

from .correlated_samples import Fold
from .ridge import Ridge
from .rows import iterate_blocks

_GAIN_SATURATION_SIZE = 100
_SCALE_BOUNDS = (0.01, 100.0)
_SIZE_PENALTY_BOUNDS = (-1.0, 3.0)
_MAX_ZERO_SHOT_WEIGHT = 0.5
# The likelihood-ratio statistic that an uninformative non-negative weight exceeds with p = 0.005.
_MIN_LIKELIHOOD_RATIO = 6.63


def compute_class_gains(class_sizes: Tensor) -> Tensor:
    """Compute the factors that offset the ridge's stronger shrinkage of small classes.

    The gain is proportional to ``size ** -0.5`` for a small class. It tends to 1 for a large
    class, whose scores already reach their targets.
    """
    return (1 + _GAIN_SATURATION_SIZE / class_sizes.clamp_min(1)).sqrt()


def compute_out_of_fold_scores(
    ridge: Ridge, labels: Tensor, zero_shot: Tensor | None, folds: Sequence[Fold]
) -> Tensor:
    """Compute each sample's class scores under a fit without its fold.

    The class frequencies of the remaining samples are subtracted, since a strongly regularised
    ridge would otherwise predict them for every sample. The class gains are then applied.

    Args:
        ridge: The regression on all N rows.
        labels: ``(N,)`` class indices.
        zero_shot: ``(N, C)`` zero-shot probabilities, or None.
        folds: The held-out folds, which score each sample once.

    Returns:
        ``(1, N, C)`` scores, or ``(2, N, C)`` with ``zero_shot``. If the ridge is fitted to the
        one-hot labels minus ``w * zero_shot``, and ``w * zero_shot`` is added to its predictions,
        the scores are ``result[0] + w * result[1]``.
    """
    class_sizes = labels.bincount()
    class_count = len(class_sizes)
    one_hot = torch.zeros(len(labels), class_count).scatter_(1, labels[:, None], 1)
    targets = one_hot if zero_shot is None else torch.cat([one_hot, zero_shot], 1)
    residuals = ridge.compute_residuals(targets)
    scores = torch.zeros(residuals.shape[1] // class_count, *one_hot.shape)

    # Folds of equal shape are solved as one batch.
    folds_by_shape = defaultdict(list)
    for scored, neighbors in folds:
        if len(scored) + len(neighbors) < len(labels):  # Otherwise no training row remains.
            folds_by_shape[len(scored), len(neighbors)].append(scored + neighbors)
    for (scored_count, neighbor_count), index_lists in folds_by_shape.items():
        fold_indices = torch.tensor(index_lists)
        fold_size = scored_count + neighbor_count
        # The factor 4 allows for temporary copies, some of them in float64.
        values_per_fold = 4 * fold_size * (fold_size + ridge.feature_count + residuals.shape[1])
        for block in iterate_blocks(len(fold_indices), values_per_fold):
            batch = fold_indices[block]
            scored_rows = batch[:, :scored_count]
            held_out = ridge.compute_held_out_residuals(batch, residuals[batch].double())
            terms = torch.stack(held_out[:, :scored_count].float().split(class_count, dim=2))
            train_sizes = class_sizes - F.one_hot(labels[batch], class_count).sum(1, keepdim=True)
            train_frequencies = train_sizes / train_sizes.sum(2, keepdim=True)
            terms[0] = one_hot[scored_rows] - terms[0] - train_frequencies
            terms[0] *= compute_class_gains(train_sizes)
            # Holding out a fold does not shrink the zero-shot term, so its gain stays the same.
            terms[1:] *= compute_class_gains(class_sizes)
            scores[:, scored_rows] = terms
    return scores


class LogitScaling(NamedTuple):
    """The three parameters that map scores to calibrated logits.

    The logits are ``scale * (scores[0] + zero_shot_weight * scores[1])``, minus
    ``size_penalty * log(class size)``. ``loss`` is their class-balanced cross-entropy.
    """

    scale: float
    zero_shot_weight: float
    size_penalty: float
    loss: float = 0.0

    def compute_logits(self, scores: Tensor, log_class_sizes: Tensor) -> Tensor:
        """Compute ``(N, C)`` logits from ``(1 or 2, N, C)`` scores."""
        combined = scores[0]
        if self.zero_shot_weight:
            combined = combined + self.zero_shot_weight * scores[-1]
        return self.scale * combined - self.size_penalty * log_class_sizes


# SciPy's idle BLAS threads busy-wait, and would compete with torch's threads for the cores.
@ThreadpoolController().wrap(limits=1, user_api="blas")
def fit_logit_scaling(scores: Tensor, labels: Tensor, log_class_sizes: Tensor) -> LogitScaling:
    """Fit the scaling that minimises the class-balanced cross-entropy.

    Args:
        scores: ``(1 or 2, N, C)``, from ``compute_out_of_fold_scores``.
        labels: ``(N,)`` class indices.
        log_class_sizes: ``(C,)``, the log of each class's training sample count.

    Returns:
        The scaling. Its ``zero_shot_weight`` is 0 unless a likelihood-ratio test supports it.
    """
    weights = 1 / labels.bincount()[labels].double().numpy()
    weights /= weights.sum()
    effective_size = 1 / float(np.square(weights).sum())
    targets = _smooth_labels(labels.numpy(), scores.shape[2], effective_size)
    arrays = (scores.double().numpy(), targets, log_class_sizes.double().numpy(), weights)
    baseline = _minimize_cross_entropy(*arrays, max_zero_shot_weight=0.0)
    if len(scores) == 1:
        return baseline
    with_zero_shot = _minimize_cross_entropy(*arrays, max_zero_shot_weight=_MAX_ZERO_SHOT_WEIGHT)
    likelihood_ratio = 2 * effective_size * (baseline.loss - with_zero_shot.loss)
    return with_zero_shot if likelihood_ratio > _MIN_LIKELIHOOD_RATIO else baseline


def _smooth_labels(labels: np.ndarray, class_count: int, sample_size: float) -> np.ndarray:
    """Build ``(N, C)`` targets as if one more sample were correct and one wrong (Platt's rule).

    Without smoothing, a small set with no errors would drive the scale to its upper bound.
    """
    off_value = 1 / (sample_size + 2) / max(class_count - 1, 1)
    targets = np.full((len(labels), class_count), off_value)
    targets[np.arange(len(labels)), labels] = (sample_size + 1) / (sample_size + 2)
    return targets / targets.sum(1, keepdims=True)


def _minimize_cross_entropy(
    scores: np.ndarray,
    targets: np.ndarray,
    log_class_sizes: np.ndarray,
    weights: np.ndarray,
    *,
    max_zero_shot_weight: float,
) -> LogitScaling:
    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_scale, zero_shot_weight, size_penalty = parameters
        scale = np.exp(log_scale)
        scaled = scale * (scores[0] + zero_shot_weight * scores[-1])
        logits = scaled - size_penalty * log_class_sizes
        log_probabilities = scipy.special.log_softmax(logits, axis=1)
        logit_gradient = weights[:, None] * (np.exp(log_probabilities) - targets)
        gradient = (
            np.vdot(logit_gradient, scaled),
            scale * np.vdot(logit_gradient, scores[-1]),
            -logit_gradient.sum(0) @ log_class_sizes,
        )
        return -weights @ (targets * log_probabilities).sum(1), np.array(gradient)

    bounds = (np.log(_SCALE_BOUNDS), (0, max_zero_shot_weight), _SIZE_PENALTY_BOUNDS)
    result = scipy.optimize.minimize(
        compute_loss_and_gradient, (1, 0, 0), jac=True, bounds=bounds, tol=1e-7
    )
    log_scale, zero_shot_weight, size_penalty = result.x.tolist()
    return LogitScaling(float(np.exp(log_scale)), zero_shot_weight, size_penalty, float(result.fun))
