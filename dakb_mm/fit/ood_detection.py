"""Out-of-distribution (OOD) detection and nearest-neighbour search over the training embeddings."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..ops.precision import disable_autocast
from .correlated_samples import Fold
from .rows import (
    Rows,
    StandardizedRows,
    compute_sketches,
    compute_squared_distances,
    iterate_blocks,
    map_blocks,
    sample_indices,
)

_FALSE_POSITIVE_RATE = 0.05
_MAX_CALIBRATION_SAMPLES = 4000
_MIN_DEVIATION = 1e-4


@dataclass(frozen=True)
class OODDetector:
    """An int8 index of the training embeddings, at 1 KB each, with an OOD threshold.

    It uses two statistics. The distance to the nearest training sample detects another domain. The
    negated maximum logit, unlike the maximum probability, detects an unseen class. The methods
    accept tensors on any device, and return CPU tensors.

    Attributes:
        signs, center: ``(D,)`` and ``(W,)``, which map an embedding to a centred count sketch.
        codes, scales: The ``(N, W)`` int8 training sketches, and their ``(N, 1)`` quantisation
            scales.
        means, deviations: ``(2,)`` moments of the two statistics on held-out samples.
        threshold: The score that 5% of those samples exceed.
    """

    signs: Tensor
    center: Tensor
    codes: Tensor
    scales: Tensor
    means: Tensor
    deviations: Tensor
    threshold: float

    def find_nearest(self, embeddings: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Find the most similar training samples.

        Args:
            embeddings: ``(B, D)`` queries.
            k: The maximum number of neighbours.

        Returns:
            The ``(B, min(k, N))`` training indices, nearest first, and their cosine similarities,
            which are accurate to about 0.03.
        """
        neighbor_count = min(k, len(self.codes))
        distances, indices = self._compute_distances(embeddings).topk(neighbor_count, largest=False)
        return indices, 1 - distances / 2

    def compute_scores(self, embeddings: Tensor, logits: Tensor) -> Tensor:
        """Compute OOD scores, as the larger of the two statistics' z-scores.

        Args:
            embeddings: ``(B, D)``.
            logits: ``(B, C)``, the classifier's output for them.

        Returns:
            ``(B,)`` scores, which are higher for samples further from the training distribution.
        """
        return self._combine_statistics(self._compute_statistics(embeddings, logits))

    def is_ood(self, embeddings: Tensor, logits: Tensor) -> Tensor:
        """Return ``(B,)`` flags for the samples whose ``compute_scores`` exceed the threshold."""
        return self.compute_scores(embeddings, logits) > self.threshold

    def _compute_statistics(self, embeddings: Tensor, logits: Tensor) -> Tensor:
        return _stack_statistics(self._compute_distances(embeddings).amin(1), logits.amax(1))

    def _combine_statistics(self, statistics: Tensor) -> Tensor:
        return ((statistics - self.means) / self.deviations).amax(1)

    def _compute_distances(self, embeddings: Tensor) -> Tensor:
        with disable_autocast(self.center):
            sketches = compute_sketches(embeddings.detach().cpu().float(), self.signs) - self.center
            return self._compute_sketch_distances(sketches)

    def _compute_sketch_distances(self, sketches: Tensor) -> Tensor:
        distances = [
            compute_squared_distances(sketches, self.codes[block] * self.scales[block])
            for block in iterate_blocks(*self.codes.shape)
        ]
        return torch.cat(distances, dim=1)


def fit_ood_detector(
    train_rows: Rows,
    validation_rows: Rows,
    compute_logits: Callable[[Tensor], Tensor],
    part_widths: Sequence[int],
) -> OODDetector:
    """Fit a detector whose threshold is calibrated on a validation set.

    A fine-tuned network needs this, because its training embeddings are not distributed like those
    of new images.

    Args:
        train_rows: ``(N, D)`` embeddings to index.
        validation_rows: ``(M, D)`` embeddings of in-distribution images that were not trained on.
        compute_logits: The classifier, from ``(B, D)`` to ``(B, C)``.
        part_widths: The widths of the concatenated parts of each row, or empty for one part.

    Returns:
        A detector that flags 5% of ``validation_rows``.
    """
    detector = _build_index(StandardizedRows(train_rows, part_widths))
    statistics = map_blocks(
        lambda block: detector._compute_statistics(block, compute_logits(block)), validation_rows
    )
    return _calibrate_threshold(detector, statistics)


def fit_out_of_fold_detector(
    rows: StandardizedRows, folds: Sequence[Fold], max_logits: Tensor, is_representative: Tensor
) -> OODDetector:
    """Fit a detector whose threshold is calibrated on the training samples, each without its fold.

    Args:
        rows: The ``(N, D)`` training embeddings.
        folds: The held-out folds. With fewer than two, the threshold is infinite.
        max_logits: ``(N,)``, each sample's highest out-of-fold logit.
        is_representative: ``(N,)`` mask of the samples to calibrate on.

    Returns:
        A detector that flags 5% of those samples.
    """
    detector = _build_index(rows)
    if len(folds) < 2:
        return detector
    # If no sample is representative, use all of them, although the threshold is then too high.
    indices = rows.all_indices[is_representative] if is_representative.any() else rows.all_indices
    indices = indices[sample_indices(len(indices), _MAX_CALIBRATION_SAMPLES)]
    fold_by_index = {index: fold for fold in folds for index in fold.scored}
    min_distances = []
    for block in iterate_blocks(len(indices), rows.row_count):
        distances = detector._compute_sketch_distances(rows.sketches[indices[block]])
        for row, index in zip(distances.numpy(), indices[block].tolist(), strict=True):
            fold = fold_by_index[index]
            row[fold.scored + fold.neighbors] = math.inf
        min_distances.append(distances.amin(1))
    statistics = _stack_statistics(torch.cat(min_distances), max_logits[indices])
    return _calibrate_threshold(detector, statistics)


def _build_index(rows: StandardizedRows) -> OODDetector:
    """Build an uncalibrated detector, which flags nothing."""
    scales = rows.sketches.abs().amax(1, keepdim=True).clamp_min(1e-12) / 127
    return OODDetector(
        signs=rows.signs,
        center=rows.sketch_center,
        codes=(rows.sketches / scales).round_().to(torch.int8),
        scales=scales,
        means=torch.zeros(2),
        deviations=torch.ones(2),
        threshold=math.inf,
    )


def _calibrate_threshold(detector: OODDetector, statistics: Tensor) -> OODDetector:
    deviations = statistics.std(0, correction=0).clamp_min(_MIN_DEVIATION)
    detector = replace(detector, means=statistics.mean(0), deviations=deviations)
    scores = detector._combine_statistics(statistics)
    # A conformal quantile: a new score exceeds the j-th of n with probability 1 - j / (n + 1).
    rank = min(len(scores), math.ceil((len(scores) + 1) * (1 - _FALSE_POSITIVE_RATE)))
    return replace(detector, threshold=float(scores.kthvalue(rank).values))


def _stack_statistics(min_distances: Tensor, max_logits: Tensor) -> Tensor:
    return torch.stack([min_distances, -max_logits.detach().cpu().float()], dim=1)
