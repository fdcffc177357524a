"""Selective prediction: which predictions to accept without review, at a target precision."""

import math
from typing import NamedTuple

import numpy as np
import scipy.special

from ..utils.errors import UserError
from .cross_validation import CrossValidationResult

_CONFIDENCE_LEVEL = 0.9


class AcceptanceRule(NamedTuple):
    """Accepts an in-distribution prediction whose top-two logit margin is at least ``margin``.

    Attributes:
        precision: The target fraction of accepted predictions that are correct.
        margin: The threshold. It is infinite if cross-validation cannot establish ``precision``.
        coverage: The fraction of out-of-fold predictions that reach the threshold.
        max_precision: The highest precision that cross-validation can establish.
        required_sample_size: The independent samples that ``precision`` needs, with no errors.
        effective_sample_size: The independent samples that cross-validation had.
    """

    precision: float
    margin: float
    coverage: float
    max_precision: float
    required_sample_size: int
    effective_sample_size: int

    def accepts(self, margin: float, is_ood: bool | None) -> bool:
        """Return whether to accept a prediction. ``is_ood`` is None without an OOD detector."""
        return margin >= self.margin and not is_ood

    def describe(self) -> str:
        """Describe the guarantee to the user, or the reason that nothing can be accepted."""
        target = f"{100 * self.precision:g}%"
        if math.isfinite(self.margin):
            return (
                f"About {self.coverage:.0%} of new images will be accepted, and with "
                f"{_CONFIDENCE_LEVEL:.0%} confidence at least {target} of those are correct. That "
                "holds for images from the same distribution as the labelled ones, and not for a "
                "new class that resembles a known one."
            )
        max_percentage = math.floor(1000 * self.max_precision) / 10
        return (
            f"Nothing can be accepted at {target}. That takes at least {self.required_sample_size} "
            "independent labelled images with confident, correct predictions, and more for each "
            f"error. These {self.effective_sample_size} can establish {max_percentage:g}%."
        )


def fit_acceptance_rule(
    cross_validation: CrossValidationResult | None, precision: float
) -> AcceptanceRule:
    """Find the lowest margin at which the Clopper-Pearson bound on the precision meets a target.

    The bound is one-sided, at 90% confidence, on the conservative out-of-fold predictions. Each
    group of correlated samples has a total weight of 1.

    Args:
        cross_validation: That of the model's ridge fit, or None if the model has none.
        precision: The target, from 0.5 to under 1.

    Returns:
        The rule, which accepts nothing if no margin meets the target.

    Raises:
        UserError: If ``precision`` is out of range, or there are no conservative predictions.
    """
    if not 0.5 <= precision < 1:
        raise UserError(f"the precision must be from 0.5 to under 1, like 0.98, not {precision}")
    margins, is_correct, weights = _collect_conservative_predictions(cross_validation)
    order = np.argsort(-margins, kind="stable")
    sorted_margins = margins[order]
    accepted_counts = weights[order].cumsum()
    error_counts = (weights * ~is_correct)[order].cumsum()
    correct_counts = np.maximum(accepted_counts - error_counts, 1e-9)
    lower_bounds = 1 - scipy.special.betaincinv(error_counts + 1, correct_counts, _CONFIDENCE_LEVEL)
    # A threshold cannot separate samples of equal margin.
    lower_bounds[:-1][np.diff(sorted_margins) == 0] = 0
    threshold = float(sorted_margins[lower_bounds >= precision].min(initial=math.inf))
    return AcceptanceRule(
        precision=precision,
        margin=threshold,
        coverage=float((margins >= threshold).mean()) if len(margins) else 0.0,
        max_precision=float(lower_bounds.max(initial=0)),
        required_sample_size=math.ceil(math.log(1 - _CONFIDENCE_LEVEL) / math.log(precision)),
        effective_sample_size=round(float(weights.sum())),
    )


def _collect_conservative_predictions(
    result: CrossValidationResult | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Collect each counted sample's margin, its correctness, and the inverse of its group size."""
    if result is None:
        raise UserError(
            "accepting needs a closed-form fit's out-of-fold logits: train without --fine-tune"
        )
    if result.conservative_margins is None or result.conservative_classes is None:
        raise UserError(
            "this model is from an earlier release: train it again to accept predictions"
        )
    # Predictions that were inflated by leakage can establish no precision.
    mask = result.is_counted & (not result.has_correlated_leakage)
    groups = result.correlated_groups[mask]
    margins = result.conservative_margins[mask]
    is_correct = (result.conservative_classes == result.labels)[mask]
    weights = 1 / groups.bincount()[groups]
    return margins.double().numpy(), is_correct.numpy(), weights.double().numpy()
