"""Temperature scaling and the expected calibration error (ECE).

Both follow Guo et al., "On Calibration of Modern Neural Networks", ICML 2017.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

_BIN_COUNT = 15
_MIN_TEMPERATURE = 0.01
_MAX_TEMPERATURE = 100.0
_BISECTION_STEPS = 30
_MIN_SAMPLE_COUNT = 30
# The likelihood-ratio statistic that one uninformative parameter exceeds with p = 0.01.
_MIN_LIKELIHOOD_RATIO = 6.63


@dataclass(frozen=True)
class Calibration:
    """A model's temperature, and the calibration error that was measured with it.

    Attributes:
        temperature: The divisor of the logits.
        sample_count: The number of images that it was measured on.
        error_after: The ECE at ``temperature``, in percentage points.
        error_before: The ECE at a temperature of 1. It is None for out-of-fold predictions.
        reason: Why the probabilities are uncalibrated, if they are.
        is_out_of_fold: Whether the images are cross-validated training images, and not a
            validation split.
    """

    temperature: float
    sample_count: int
    error_after: float
    error_before: float | None = None
    reason: str | None = None
    is_out_of_fold: bool = False


def calibrate_temperature(logits: Tensor, labels: Tensor) -> Calibration:
    """Fit a temperature on a validation split, and keep it only if it helps significantly.

    Args:
        logits: ``(N, C)`` uncalibrated logits.
        labels: ``(N,)`` class indices.

    Returns:
        The calibration. If the fitted temperature is rejected, it has 1 and a ``reason``.
    """
    temperature = fit_temperature(logits, labels)
    error_before = compute_calibration_error(logits, labels)
    calibration = Calibration(
        temperature=temperature,
        sample_count=len(labels),
        error_after=compute_calibration_error(logits, labels, temperature),
        error_before=error_before,
    )
    loss_before = F.cross_entropy(logits, labels, reduction="sum")
    loss_after = F.cross_entropy(logits / temperature, labels, reduction="sum")
    reason = _find_rejection_reason(calibration)
    if not reason and 2 * (loss_before - loss_after) < _MIN_LIKELIHOOD_RATIO:
        reason = f"{len(labels)} validation images give no clear evidence that a temperature helps"
    if reason:
        return replace(calibration, temperature=1.0, error_after=error_before, reason=reason)
    return calibration


def measure_out_of_fold_calibration(
    confidence: Tensor, is_correct: Tensor, effective_sample_size: float
) -> Calibration:
    """Measure the calibration of a ridge fit, whose logit scale is already in its weights.

    Args:
        confidence: ``(N,)`` out-of-fold probabilities of the predicted classes.
        is_correct: ``(N,)``, whether each prediction equals its label.
        effective_sample_size: The number of independent samples that the N are equivalent to.

    Returns:
        A calibration with a temperature of 1, and a ``reason`` if the sample is too small.
    """
    reason = None
    if effective_sample_size < _MIN_SAMPLE_COUNT:
        reason = "there are too few independent images to set their scale"
    return Calibration(
        temperature=1.0,
        sample_count=len(is_correct),
        error_after=_compute_binned_error(confidence, is_correct),
        reason=reason,
        is_out_of_fold=True,
    )


def describe_calibration(calibration: Calibration | None) -> str:
    """Describe to the user whether the probabilities are calibrated, and on what data.

    Args:
        calibration: The model's calibration, or None if it was never validated.

    Returns:
        One or two sentences.
    """
    if calibration is None:
        return (
            "Probabilities are uncalibrated: this checkpoint was not validated on a validation "
            "split. To get one, train to the end with --holdout 0.1."
        )
    if calibration.is_out_of_fold and not calibration.reason:
        return (
            f"Probabilities are calibrated on {calibration.sample_count} cross-validated training "
            f"images, where their calibration error is {calibration.error_after:.1f} points."
        )
    # An older checkpoint may store a temperature that fails these checks, and no reason.
    reason = calibration.reason or _find_rejection_reason(calibration)
    if reason:
        return f"Probabilities are uncalibrated: {reason}."
    return (
        f"Probabilities are calibrated: temperature {calibration.temperature:.2f}, fitted on "
        f"{calibration.sample_count} validation images, takes their calibration error from "
        f"{calibration.error_before:.1f} to {calibration.error_after:.1f} points."
    )


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Find the temperature that minimises the cross-entropy.

    The targets are smoothed as if one more sample were correct and one wrong (Platt's rule).
    Otherwise a small set with no errors would drive the temperature to 0.

    Args:
        logits: ``(N, C)``.
        labels: ``(N,)`` class indices.

    Returns:
        The divisor of the logits, from 0.01 to 100.
    """
    logits = logits.double()
    sample_count, class_count = logits.shape
    label_logits = logits.gather(1, labels[:, None]).squeeze(1)
    mean_other_logits = (logits.sum(1) - label_logits) / max(class_count - 1, 1)
    weighted_logits = (sample_count + 1) * label_logits + mean_other_logits
    target_logit = weighted_logits.mean() / (sample_count + 2)
    # The loss is convex in 1 / temperature, so bisect on the sign of its derivative.
    low = _MIN_TEMPERATURE
    high = _MAX_TEMPERATURE
    for _ in range(_BISECTION_STEPS):
        temperature = (low * high) ** 0.5
        expected_logit = ((logits / temperature).softmax(1) * logits).sum(1).mean()
        if expected_logit > target_logit:  # The probabilities are overconfident.
            low = temperature
        else:
            high = temperature
    return temperature


def compute_calibration_error(logits: Tensor, labels: Tensor, temperature: float = 1.0) -> float:
    """Compute the ECE: the mean gap between confidence and accuracy over 15 equal-width bins.

    Args:
        logits: ``(N, C)``.
        labels: ``(N,)`` class indices.
        temperature: The divisor of the logits.

    Returns:
        The error in percentage points.
    """
    confidence, predictions = (logits.double() / temperature).softmax(1).max(1)
    return _compute_binned_error(confidence, predictions == labels)


def _compute_binned_error(confidence: Tensor, is_correct: Tensor) -> float:
    bins = (confidence * _BIN_COUNT).long().clamp_max(_BIN_COUNT - 1)
    gaps = torch.bincount(bins, weights=confidence.double() - is_correct.double())
    return float(100 * gaps.abs().sum() / max(len(is_correct), 1))


def _find_rejection_reason(calibration: Calibration) -> str | None:
    if calibration.sample_count < _MIN_SAMPLE_COUNT:
        return f"{calibration.sample_count} validation images are too few to fit a temperature"
    if not 1.01 * _MIN_TEMPERATURE < calibration.temperature < 0.99 * _MAX_TEMPERATURE:
        return "the best temperature is at its bound, as for a model that has learnt little"
    if calibration.error_before is not None and calibration.error_after >= calibration.error_before:
        return "a temperature did not lower the calibration error of the validation images"
    return None
