"""Accuracy estimates with 95% confidence intervals, and the precision-recall curve."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy


class Estimate(NamedTuple):
    """A value and the bounds of its 95% confidence interval, in per cent or percentage points."""

    value: float
    low: float
    high: float

    def to_fraction(self) -> "Estimate":
        """Convert all three numbers from per cent to fractions of 1."""
        return Estimate(self.value / 100, self.low / 100, self.high / 100)


def compute_wilson_interval(fraction: float, sample_size: float) -> Estimate:
    """Compute the Wilson score interval of a binomial proportion.

    Args:
        fraction: The observed proportion, from 0 to 1.
        sample_size: The number of trials. An effective sample size is rounded, to at least 1.

    Returns:
        The proportion and its interval, in per cent.
    """
    trial_count = max(round(sample_size), 1)
    success_count = round(fraction * trial_count)
    interval = scipy.stats.binomtest(success_count, trial_count).proportion_ci(method="wilson")
    return Estimate(100 * fraction, 100 * float(interval.low), 100 * float(interval.high))


def compute_mean_class_accuracy(labels: np.ndarray, is_correct: np.ndarray) -> Estimate:
    """Compute the mean per-class accuracy (balanced accuracy) over the classes in ``labels``.

    Args:
        labels: ``(N,)`` classes.
        is_correct: ``(N,)``, whether each prediction is correct, or its mean over several runs.

    Returns:
        The accuracy in per cent. Small classes widen its interval.
    """
    _, class_indices, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    accuracies = np.bincount(class_indices, weights=is_correct) / class_sizes
    sample_size = len(class_sizes) ** 2 / float((1 / class_sizes).sum())
    return compute_wilson_interval(float(accuracies.mean()), sample_size)


def compute_paired_difference(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """Compute the accuracy difference of two models on the same samples, with a paired t interval.

    Args:
        first: ``(N,)``, the fraction of the first model's runs that are correct on each sample.
        second: ``(N,)``, the same for the second model.

    Returns:
        The first accuracy minus the second, in percentage points.
    """
    differences = 100 * (np.asarray(first, float) - np.asarray(second, float))
    mean = float(differences.mean())
    standard_error = scipy.stats.sem(differences)
    half_width = float(scipy.stats.t.ppf(0.975, len(differences) - 1) * standard_error)
    if half_width == 0:
        # Agreement on every sample does not prove two models equal, so use the rule of three.
        half_width = min(100, 300 / len(differences))
    return Estimate(mean, mean - half_width, mean + half_width)


def compute_mean_estimate(estimates: Sequence[Estimate]) -> Estimate:
    """Average estimates, adding the half-widths of their intervals in quadrature.

    Args:
        estimates: Independent estimates with symmetric intervals.

    Returns:
        Their mean, with its interval.
    """
    values, lows, _ = np.array(estimates).T
    mean = float(values.mean())
    half_width = float(np.linalg.norm(values - lows)) / len(values)
    return Estimate(mean, mean - half_width, mean + half_width)


def compute_precision_at_hits(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Compute the one-vs-rest precision at the threshold of each positive sample.

    Args:
        scores: ``(N,)`` scores for one class. Tied scores are recalled together.
        is_positive: ``(N,)`` mask of the P samples of that class.

    Returns:
        ``(P,)`` precisions, by descending score. Their mean is the average precision.
    """
    all_keys = np.sort(-scores)
    positive_keys = np.sort(-scores[is_positive])
    true_positive_counts = np.searchsorted(positive_keys, positive_keys, "right")
    return true_positive_counts / np.searchsorted(all_keys, positive_keys, "right")
