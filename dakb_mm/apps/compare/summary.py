"""Aggregates the runs of each row into metrics."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np

from ...evaluation.functional.intervals import (
    Estimate,
    compute_mean_class_accuracy,
    compute_paired_difference,
)
from .records import ModelCost, RunRecord
from .study import StudyRow


@dataclass
class RowSummary:
    """The metrics of one row, averaged over seeds. Accuracies are in per cent.

    ``gain`` is over the baseline, and ``reference_gain`` over the row ``reference_name``. Each is
    None if there is no such other row, or if it was evaluated on different images. ``top1_std`` is
    None if every seed gave the same outcome on every image.
    """

    name: str
    image_count: int
    seed_count: int
    top1: float
    top1_std: float | None
    mean_per_class: float
    gain: Estimate | None
    paper_top1: float | None
    gate_range: float | None
    training_seconds: float
    cost: ModelCost
    reference_name: str | None
    reference_gain: Estimate | None


def summarize_rows(
    results: Sequence[tuple[StudyRow, list[RunRecord]]], benchmark: str | None
) -> list[RowSummary]:
    """Compute each row's metrics, and its paired gain over the baseline.

    Args:
        results: Each row with one record for each seed. The first row is the baseline.
        benchmark: Selects the paper's accuracy to quote. None selects CUB's.

    Returns:
        One summary for each row, in order.
    """
    row_accuracies = [_compute_image_accuracies(runs) for _, runs in results]
    by_name = {row.name: values for (row, _), values in zip(results, row_accuracies, strict=True)}
    summaries: list[RowSummary] = []
    for (row, runs), accuracies in zip(results, row_accuracies, strict=True):
        label_by_key = {key: label for run in runs for key, label in run.labels.items()}
        labels = np.array([label_by_key[key] for key in accuracies])
        top1_by_seed = [100 * fmean(run.is_correct.values()) for run in runs]
        is_random = any(run.is_correct != runs[0].is_correct for run in runs)
        gate_ranges = [run.gate_range for run in runs if run.gate_range is not None]
        summaries.append(
            RowSummary(
                name=row.name,
                image_count=len(accuracies),
                seed_count=len(runs),
                top1=100 * fmean(accuracies.values()),
                top1_std=stdev(top1_by_seed) if is_random else None,
                mean_per_class=compute_mean_class_accuracy(
                    labels, np.array([*accuracies.values()])
                ).value,
                gain=_estimate_gain(accuracies, row_accuracies[0]) if summaries else None,
                paper_top1=row.paper.get(benchmark or "cub"),
                gate_range=fmean(gate_ranges) if gate_ranges else None,
                training_seconds=fmean(run.training_seconds for run in runs),
                cost=runs[0].cost,
                reference_name=row.against,
                reference_gain=_estimate_gain(accuracies, by_name.get(row.against or "", {})),
            )
        )
    return summaries


def _estimate_gain(accuracies: dict[str, float], reference: dict[str, float]) -> Estimate | None:
    if accuracies.keys() != reference.keys():
        return None
    return compute_paired_difference(
        list(accuracies.values()), [reference[key] for key in accuracies]
    )


def _compute_image_accuracies(runs: list[RunRecord]) -> dict[str, float]:
    """Average each image over the seeds, whose results on one image are not independent samples."""
    outcomes = defaultdict(list)
    for run in runs:
        for key, is_correct in run.is_correct.items():
            outcomes[key].append(is_correct)
    return {key: fmean(values) for key, values in outcomes.items()}
