"""The out-of-fold predictions of a ridge fit, and the estimates that follow from them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..evaluation.functional.calibration import Calibration, measure_out_of_fold_calibration
from ..evaluation.functional.intervals import Estimate, compute_wilson_interval

# The out-of-fold errors of mutual neighbours are correlated, so the accuracy has a higher variance
# than with independent predictions. Each prediction counts as this fraction of an independent one.
_SAMPLE_SIZE_FACTOR = 0.6


def count_groups_per_class(labels: Tensor, groups: Tensor) -> Tensor:
    """Count the distinct ``groups`` in each class, from two ``(N,)`` tensors."""
    return torch.stack([labels, groups]).unique(dim=1)[0].bincount()


@dataclass(frozen=True)
class CrossValidationResult:
    """Each training sample's logits, from a fit without its group and its same-class neighbours.

    A checkpoint of format 2 has none of the attributes after ``is_scored``.

    Attributes:
        penalty: The ridge penalty, relative to the mean squared norm of a row.
        logit_scale: The factor from ridge scores to logits.
        labels: ``(N,)`` class indices.
        fold_ids: ``(N,)`` ids from 0, equal for samples that were held out and scored together.
        correlated_groups: ``(N,)`` ids of the groups of duplicates and images of one scene. They
            equal ``fold_ids``, unless most groups cover nearly a whole class.
        top_classes, top_logits: ``(N, min(C, 10))`` out-of-fold predictions, highest logit first.
        label_logits, log_sum_exp: ``(N,)``. Their difference is the label's log-probability.
        is_scored: ``(N,)``. False if the sample's fold contains its whole class, so that its
            out-of-fold logits say nothing about the classifier.
        is_randomly_sampled: ``(N,)`` mask of the samples that represent new images. None means all.
        is_confirmed: ``(N,)`` mask of the samples whose label a person has verified.
        optimistic_classes: ``(N,)`` predictions with only the sample's group held out.
        conservative_classes, conservative_margins: ``(N,)`` predictions with the widest
            neighbourhood held out, and the differences between their two highest logits.
        log_prior: ``(C,)``, the class prior's term in the logits, which is 0 for a uniform prior.
        zero_shot_weight: The weight of the zero-shot prior.
        top1_without_zero_shot: The top-1 accuracy in per cent with that weight at 0.
    """

    penalty: float
    logit_scale: float
    labels: Tensor
    fold_ids: Tensor
    correlated_groups: Tensor
    top_classes: Tensor
    top_logits: Tensor
    label_logits: Tensor
    log_sum_exp: Tensor
    is_scored: Tensor
    is_randomly_sampled: Tensor | None = None
    is_confirmed: Tensor | None = None
    optimistic_classes: Tensor | None = None
    conservative_classes: Tensor | None = None
    conservative_margins: Tensor | None = None
    log_prior: Tensor | None = None
    zero_shot_weight: float = 0.0
    top1_without_zero_shot: float | None = None

    @property
    def is_counted(self) -> Tensor:
        """``(N,)`` mask of the samples that the estimates use: scored and randomly sampled."""
        if self.is_randomly_sampled is None:
            return self.is_scored
        return self.is_scored & self.is_randomly_sampled

    @property
    def has_correlated_leakage(self) -> bool:
        """Whether correlated samples were split across folds, which inflates the accuracy."""
        return len(self.fold_ids.unique()) > len(self.correlated_groups.unique())

    @property
    def is_correct(self) -> Tensor:
        """``(N,)`` mask of the samples whose out-of-fold prediction equals their label."""
        return self.top_classes[:, 0] == self.labels

    @property
    def confidence(self) -> Tensor:
        """``(N,)`` out-of-fold probabilities of the predicted classes."""
        return (self.top_logits[:, 0] - self.log_sum_exp).exp()

    @property
    def label_probability(self) -> Tensor:
        """``(N,)`` out-of-fold probabilities of the labels."""
        return (self.label_logits - self.log_sum_exp).exp()

    @property
    def unscorable_classes(self) -> list[int]:
        """The classes whose samples are all in one fold, so that they have no accuracy estimate."""
        fold_counts = count_groups_per_class(self.labels, self.fold_ids)
        return (fold_counts == 1).nonzero().flatten().tolist()

    def estimate_accuracy(self, label: int | None = None) -> Estimate | None:
        """Estimate the top-1 accuracy on new images.

        Args:
            label: The class to estimate it for. None means all classes.

        Returns:
            The accuracy in per cent with its 95% interval, or None if no sample is counted.
        """
        mask = self._select_counted(label)
        if not mask.any():
            return None
        weights = torch.ones(int(mask.sum()))
        min_accuracy = self._chance_accuracy if label is None else 0
        return self._estimate_weighted_accuracy(mask, weights, min_accuracy)

    def estimate_mean_class_accuracy(self) -> Estimate:
        """Estimate the mean per-class accuracy in per cent. Some sample must be counted."""
        labels = self.labels[self.is_counted]
        weights = 1 / labels.bincount()[labels].double()
        return self._estimate_weighted_accuracy(self.is_counted, weights, self._chance_accuracy)

    def compute_effective_sample_size(self, label: int | None = None) -> float:
        """Compute Kish's effective sample size, taking each group's errors as fully correlated.

        Args:
            label: The class to compute it for. None means all classes.

        Returns:
            The number of independent samples that the counted ones are equivalent to.
        """
        sizes = self.correlated_groups[self._select_counted(label)].bincount().double()
        return float(sizes.sum() ** 2 / sizes.square().sum()) if len(sizes) else 0.0

    def compute_calibration(self) -> Calibration:
        """Compute the calibration error of the counted samples' out-of-fold probabilities."""
        mask = self.is_counted
        effective_size = 0 if self.has_correlated_leakage else self.compute_effective_sample_size()
        return measure_out_of_fold_calibration(
            self.confidence[mask], self.is_correct[mask], effective_size
        )

    def reconstruct_logits(self, num_classes: int) -> Tensor:
        """Reconstruct dense out-of-fold logits from the stored top ten.

        Args:
            num_classes: C.

        Returns:
            ``(N, C)`` logits. The label's is exact, and the other classes outside the top ten
            divide the remaining probability equally.
        """
        top_probability = (self.top_logits - self.log_sum_exp[:, None]).exp().sum(1)
        tail_count = max(num_classes - self.top_logits.shape[1], 1)
        tail_probability = (1 - top_probability).clamp_min(1e-12) / tail_count
        tail_logits = tail_probability.log() + self.log_sum_exp
        tail_logits = tail_logits.minimum(self.top_logits[:, -1] - 1e-3)
        logits = tail_logits[:, None].repeat(1, num_classes)
        logits.scatter_(1, self.top_classes, self.top_logits)
        return logits.scatter_(1, self.labels[:, None], self.label_logits[:, None])

    def find_label_errors(self) -> Tensor:
        """Find the label-error candidates: scored samples whose prediction is not their label.

        The predicted class, ``top_classes[:, 0]``, must beat the label under both the uniform and
        the training class prior. The optimistic prediction must differ from the label too, and a
        confirmed label is never a candidate.

        Returns:
            Sample indices, by descending margin of the predicted class over the label.
        """
        predictions = self.top_classes[:, 0]
        margins = self.top_logits[:, 0] - self.label_logits
        is_candidate = ~self.is_correct & self.is_scored
        if self.log_prior is not None and self.optimistic_classes is not None:
            sizes = self.labels.bincount(minlength=len(self.log_prior)).clamp_min(1)
            margins = margins - self.log_prior[predictions] + self.log_prior[self.labels]
            margins = margins - (sizes[self.labels] / sizes[predictions]).log().clamp_min(0)
            is_candidate &= (margins > 0) & (self.optimistic_classes != self.labels)
        if self.is_confirmed is not None:
            is_candidate &= ~self.is_confirmed
        candidates = is_candidate.nonzero().flatten()
        return candidates[margins[candidates].argsort(descending=True, stable=True)]

    @property
    def _chance_accuracy(self) -> float:
        # Holding a sample out biases the fit against its class. So on uninformative embeddings the
        # out-of-fold accuracy is below chance, although the classifier's own accuracy is not.
        return 1 / len(self.labels.unique())

    def _select_counted(self, label: int | None) -> Tensor:
        return self.is_counted if label is None else self.is_counted & (self.labels == label)

    def _estimate_weighted_accuracy(
        self, mask: Tensor, weights: Tensor, min_accuracy: float
    ) -> Estimate:
        """Estimate an accuracy whose interval spans the conservative and optimistic intervals."""
        weights = weights.double() / weights.sum()
        group_weights = self.correlated_groups[mask].bincount(weights)
        sample_size = _SAMPLE_SIZE_FACTOR / float(group_weights.square().sum())

        def compute_accuracy(predictions: Tensor) -> float:
            error_rate = float(weights @ (predictions != self.labels)[mask].double())
            return min(max(1 - error_rate, min_accuracy), 1)

        variants = (self.top_classes[:, 0], self.conservative_classes, self.optimistic_classes)
        accuracies = [compute_accuracy(variant) for variant in variants if variant is not None]
        return Estimate(
            100 * accuracies[0],
            compute_wilson_interval(min(accuracies), sample_size).low,
            compute_wilson_interval(max(accuracies), sample_size).high,
        )
