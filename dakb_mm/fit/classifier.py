"""The closed-form ridge fit, from embeddings to a calibrated linear classifier."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from ..ops.zero_shot import compute_zero_shot_probabilities
from ..utils.errors import UserError
from .correlated_samples import (
    CONSERVATIVE_RADIUS,
    ESTIMATE_RADIUS,
    Fold,
    build_folds,
    find_correlations,
)
from .cross_validation import CrossValidationResult, count_groups_per_class
from .ood_detection import OODDetector, fit_out_of_fold_detector
from .out_of_fold import (
    LogitScaling,
    compute_class_gains,
    compute_out_of_fold_scores,
    fit_logit_scaling,
)
from .ridge import FeatureRidge, GramRidge, Ridge, compute_centered_gram
from .rows import Rows, StandardizedRows, map_blocks, sample_indices

EXACT_LIMIT = 6000
_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
# Used if no sample can be scored. They are typical of the values that cross-validation selects.
_FALLBACK_PENALTY = 0.3
_FALLBACK_LOGIT_SCALE = 1.0
# The sizes of the subsets on which the penalty and the logit scaling are selected.
_TUNING_SAMPLE_COUNT = 1500
_MIN_TUNING_SAMPLES_PER_CLASS = 30
_MAX_SCALING_LOGITS = 10**6
_STORED_TOP_K = 10
_DOMINANT_GROUP_FRACTION = 0.75
_MIN_OOD_CALIBRATION_SAMPLES = 20
_EMPTY_CLASS_LOGIT = -30.0


@dataclass(frozen=True)
class RidgeFit:
    """A calibrated linear classifier, whose logits are ``rows @ weight.T + bias``.

    Attributes:
        weight, bias: ``(C, D)`` and ``(C,)``.
        mean: ``(D,)``, the mean training embedding.
        name_gain: ``(C,)``. With ``name_vectors``, add this times the zero-shot probabilities to
            the logits.
        cross_validation: The out-of-fold predictions, which estimate the accuracy.
        ood_detector: Flags out-of-distribution samples, and finds similar training samples.
    """

    weight: Tensor
    bias: Tensor
    mean: Tensor
    name_gain: Tensor
    cross_validation: CrossValidationResult
    ood_detector: OODDetector


@dataclass(frozen=True)
class _CrossValidator:
    """Scores a ridge on fixed folds. ``labels`` index only the classes that have samples."""

    labels: Tensor
    zero_shot: Tensor | None
    folds: Sequence[Fold]
    is_scored: Tensor

    @property
    def log_class_sizes(self) -> Tensor:
        log_sizes = self.labels.bincount().log()
        return log_sizes - log_sizes.mean()

    def compute_scores(self, ridge: Ridge) -> Tensor:
        scores = compute_out_of_fold_scores(ridge, self.labels, self.zero_shot, self.folds)
        if any(fold.neighbors for fold in self.folds):
            # Holding out neighbours raises the class gain, which for an easy class outweighs the
            # lost samples. So cap the label's score at its value with the neighbours in the fit.
            group_folds = [Fold(fold.scored, []) for fold in self.folds]
            upper_bounds = compute_out_of_fold_scores(ridge, self.labels, None, group_folds)
            label_entries = (0, torch.arange(len(self.labels)), self.labels)
            scores[label_entries] = scores[label_entries].minimum(upper_bounds[label_entries])
        return scores

    def fit_scaling(self, scores: Tensor) -> LogitScaling:
        indices = self.is_scored.nonzero().flatten()
        if not len(indices):
            return LogitScaling(
                _FALLBACK_LOGIT_SCALE, self._choose_fallback_zero_shot_weight(), 0.0
            )
        indices = indices[sample_indices(len(indices), _MAX_SCALING_LOGITS // scores.shape[2] + 1)]
        return fit_logit_scaling(scores[:, indices], self.labels[indices], self.log_class_sizes)

    def select_subset(self, indices: Tensor) -> "_CrossValidator":
        classes, labels = self.labels[indices].unique(return_inverse=True)
        new_indices = {old: new for new, old in enumerate(indices.tolist())}

        def map_indices(old_indices: list[int]) -> list[int]:
            return [new_indices[index] for index in old_indices if index in new_indices]

        folds = [Fold(map_indices(fold.scored), map_indices(fold.neighbors)) for fold in self.folds]
        return _CrossValidator(
            labels=labels,
            zero_shot=None if self.zero_shot is None else self.zero_shot[indices][:, classes],
            folds=[fold for fold in folds if fold.scored],
            is_scored=self.is_scored[indices],
        )

    def _choose_fallback_zero_shot_weight(self) -> float:
        """Judge the zero-shot prior by its training accuracy, which needs no held-out samples."""
        if self.zero_shot is None or self.zero_shot.shape[1] < 3:
            return 0.0
        accuracy = (self.zero_shot.argmax(1) == self.labels).double().mean()
        return 0.5 if accuracy > 0.7 else 0.0


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def fit_classifier(
    rows: Rows,
    labels: ArrayLike,
    num_classes: int,
    groups: ArrayLike | None = None,
    exact_limit: int = EXACT_LIMIT,
    *,
    part_widths: Sequence[int] = (),
    name_vectors: Tensor | None = None,
    class_shares: Tensor | None = None,
    is_typical: Sequence[bool] | None = None,
) -> RidgeFit:
    """Fit a ridge classifier, with its penalty and logit scale selected by cross-validation.

    It runs on the CPU, and does not use the global random state.

    Args:
        rows: ``(N, D)`` embeddings. They are read in blocks, by ascending indices.
        labels: ``(N,)`` class indices, from 0.
        num_classes: C. A class with no samples is never predicted.
        groups: ``(N,)`` integers, equal for samples that must be held out together.
        exact_limit: If both N and D exceed it, the weights are restricted to the span of this many
            rows (the Nystrom method), so that time and memory are linear in N.
        part_widths: The widths of the parts, if each row concatenates several embeddings. The
            parts are scaled to equal variance, and columns after the last part get no weight.
        name_vectors: ``(C, W)`` text embeddings of the class names, for a zero-shot prior. They
            are compared with the last W values of each row.
        class_shares: ``(C,)``, the class prior of new images, up to a factor. None means uniform.
        is_typical: ``(N,)`` mask of the randomly sampled rows, on which the accuracy is estimated.
            None means all rows.

    Returns:
        The classifier, with its cross-validation result and OOD detector.

    Raises:
        UserError: If a shape or a label is invalid, or an embedding is not finite.
    """
    all_labels, known_groups = _validate_inputs(rows, labels, num_classes, groups, is_typical)
    # The regression sees only the non-empty classes, and ``targets`` index those.
    classes, targets = all_labels.unique(return_inverse=True)
    prior = torch.ones(len(classes)) if class_shares is None else class_shares[classes]
    log_prior = (prior / prior.mean()).log()
    standardized = StandardizedRows(rows, part_widths)
    zero_shot = None
    if name_vectors is not None:
        zero_shot = map_blocks(
            lambda block: compute_zero_shot_probabilities(block, name_vectors), rows
        )[:, classes]

    correlations = find_correlations(standardized.sketches, targets, known_groups)
    # A class that is one group is indistinguishable from a class that is very easy to separate.
    # Holding out such a group leaves nothing to learn from, so it only widens the intervals.
    is_degenerate = _has_dominant_groups(correlations.groups, targets)
    fold_ids = known_groups if is_degenerate else correlations.groups
    is_scored = count_groups_per_class(targets, fold_ids)[targets] > 1
    folds = build_folds(correlations, fold_ids, targets, ESTIMATE_RADIUS)
    validator = _CrossValidator(targets, zero_shot, folds, is_scored)

    ridge = _select_ridge(standardized, validator, exact_limit)
    scores = validator.compute_scores(ridge)
    scaling = validator.fit_scaling(scores)

    def insert_empty_classes(values: Tensor, fill_value: float, dim: int = 0) -> Tensor:
        if len(classes) == num_classes:
            return values
        shape = (*values.shape[:dim], num_classes, *values.shape[dim + 1 :])
        return values.new_full(shape, fill_value).index_copy_(dim, classes, values)

    def compute_logits(scores: Tensor, scaling: LogitScaling) -> Tensor:
        logits = scaling.compute_logits(scores, validator.log_class_sizes).add_(log_prior)
        return insert_empty_classes(logits, _EMPTY_CLASS_LOGIT, dim=1)

    def predict_at_radius(radius: float) -> tuple[Tensor, Tensor]:
        """Return the out-of-fold classes and margins with this neighbour radius."""
        variant = replace(validator, folds=build_folds(correlations, fold_ids, targets, radius))
        top_two = compute_logits(variant.compute_scores(ridge), scaling).topk(min(num_classes, 2))
        return top_two.indices[:, 0].clone(), top_two.values[:, 0] - top_two.values[:, -1]

    top1_without_zero_shot = None
    if zero_shot is not None and is_scored.any():
        predictions = compute_logits(scores[:1], validator.fit_scaling(scores[:1])).argmax(1)
        top1_without_zero_shot = 100 * float((predictions == all_labels)[is_scored].double().mean())
    logits = compute_logits(scores, scaling)
    del scores  # Free it before the other radii allocate theirs.
    top_logits, top_classes = logits.topk(min(num_classes, _STORED_TOP_K))
    optimistic_classes, _ = predict_at_radius(0)
    conservative_classes, conservative_margins = predict_at_radius(CONSERVATIVE_RADIUS)
    result = CrossValidationResult(
        penalty=ridge.penalty,
        logit_scale=scaling.scale,
        labels=all_labels,
        fold_ids=fold_ids,
        correlated_groups=correlations.groups,
        top_classes=top_classes,
        top_logits=top_logits,
        label_logits=logits[standardized.all_indices, all_labels],
        log_sum_exp=logits.logsumexp(1),
        is_scored=is_scored,
        is_randomly_sampled=(
            None if is_typical is None else torch.tensor(np.asarray(is_typical, bool))
        ),
        optimistic_classes=optimistic_classes,
        conservative_classes=conservative_classes,
        conservative_margins=conservative_margins,
        log_prior=insert_empty_classes(log_prior, 0.0),
        zero_shot_weight=scaling.zero_shot_weight,
        top1_without_zero_shot=top1_without_zero_shot,
    )

    weight, bias, zero_shot_gain = _solve_classifier(ridge, validator, scaling)
    has_enough_counted = result.is_counted.sum() >= _MIN_OOD_CALIBRATION_SAMPLES
    ood_mask = result.is_counted if has_enough_counted else is_scored
    return RidgeFit(
        weight=insert_empty_classes(weight, 0.0),
        bias=insert_empty_classes(bias + log_prior, _EMPTY_CLASS_LOGIT),
        mean=standardized.mean,
        name_gain=insert_empty_classes(zero_shot_gain, 0.0),
        cross_validation=result,
        ood_detector=fit_out_of_fold_detector(standardized, folds, top_logits[:, 0], ood_mask),
    )


def _validate_inputs(
    rows: Rows,
    labels: ArrayLike,
    num_classes: int,
    groups: ArrayLike | None,
    is_typical: Sequence[bool] | None,
) -> tuple[Tensor, Tensor]:
    """Validate the arguments, and return the labels and the group ids renumbered from 0."""
    if len(rows.shape) != 2 or 0 in rows.shape:
        raise UserError(f"rows must have a non-empty shape (N, D), not {tuple(rows.shape)}")
    row_count = rows.shape[0]
    labels = np.asarray(labels)
    groups = np.arange(row_count) if groups is None else np.asarray(groups)
    for name, values in (("labels", labels), ("groups", groups)):
        if values.shape != (row_count,) or values.dtype.kind not in "iu":
            raise UserError(f"{name} must hold one integer for each of the {row_count} rows")
    if is_typical is not None and len(is_typical) != row_count:
        raise UserError(f"is_typical must hold one value for each of the {row_count} rows")
    if labels.min() < 0 or labels.max() >= num_classes:
        raise UserError(
            f"labels must be from 0 to {num_classes - 1}, not {labels.min()} to {labels.max()}: "
            "set model.head.num_classes to the class count"
        )
    _, group_ids = np.unique(groups, return_inverse=True)
    return torch.from_numpy(labels.astype(np.int64)), torch.from_numpy(group_ids)


def _has_dominant_groups(groups: Tensor, labels: Tensor) -> bool:
    """Return whether most samples are in a group that covers nearly all of its class."""
    class_fractions = groups.bincount()[groups] / labels.bincount()[labels]
    return bool((class_fractions > _DOMINANT_GROUP_FRACTION).double().mean() > 0.5)


def _select_ridge(rows: StandardizedRows, validator: _CrossValidator, exact_limit: int) -> Ridge:
    """Select the penalty with the lowest out-of-fold cross-entropy, and factorise its ridge."""
    indices = _sample_tuning_indices(validator.labels)
    uses_all_rows = len(indices) == rows.row_count
    gram = compute_centered_gram(rows, indices)
    tuning = validator if uses_all_rows else validator.select_subset(indices)

    def compute_loss(penalty: float) -> float:
        return tuning.fit_scaling(tuning.compute_scores(GramRidge(rows, penalty, gram))).loss

    penalty = min(_PENALTIES, key=compute_loss) if tuning.is_scored.any() else _FALLBACK_PENALTY
    if rows.row_count > exact_limit:
        return FeatureRidge(rows, penalty, exact_limit)
    full_gram = gram if uses_all_rows else compute_centered_gram(rows, rows.all_indices)
    return GramRidge(rows, penalty, full_gram)


def _sample_tuning_indices(labels: Tensor) -> Tensor:
    """Sample a stratified subset, dropping whole classes if each would get too few samples."""
    if len(labels) <= _TUNING_SAMPLE_COUNT:
        return torch.arange(len(labels))
    class_count = len(labels.bincount())
    max_per_class = max(_TUNING_SAMPLE_COUNT // class_count, _MIN_TUNING_SAMPLES_PER_CLASS)
    indices: list[int] = []
    for label in torch.randperm(class_count, generator=torch.Generator().manual_seed(0)).tolist():
        members = (labels == label).nonzero().flatten()
        indices += members[sample_indices(len(members), max_per_class)].tolist()
        if len(indices) >= _TUNING_SAMPLE_COUNT:
            break
    return torch.tensor(sorted(indices))


def _solve_classifier(
    ridge: Ridge, validator: _CrossValidator, scaling: LogitScaling
) -> tuple[Tensor, Tensor, Tensor]:
    """Solve for the weight, bias and zero-shot gain on all rows, with the scaling folded in."""
    one_hot = F.one_hot(validator.labels).float()
    targets = one_hot
    if validator.zero_shot is not None:
        targets = one_hot - scaling.zero_shot_weight * validator.zero_shot
    weight, bias = ridge.solve(targets)
    gains = scaling.scale * compute_class_gains(validator.labels.bincount())
    bias = (bias - one_hot.mean(0)) * gains - scaling.size_penalty * validator.log_class_sizes
    return weight.mul_(gains[:, None]), bias, scaling.zero_shot_weight * gains
