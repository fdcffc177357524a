"""Computes the report's per-class metrics, and its summary in plain words."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np

from ...apis.testing import ScoredImages
from ...evaluation.functional.score import MEAN_PER_CLASS, OUT_OF_FOLD

_HIGH_CONFIDENCE = 0.9
_MIN_CONFIDENT_COUNT = 10
_MAX_CONFUSED_PAIRS = 10


class ClassMetrics(NamedTuple):
    """One class's metrics, in per cent.

    ``precision`` is None if the class was never predicted, and ``recall`` if it has no image.
    """

    name: str
    image_count: int
    precision: float | None
    recall: float | None


def compute_class_metrics(
    classes: tuple[str, ...], labels: np.ndarray, predicted: np.ndarray
) -> list[ClassMetrics]:
    """Compute the precision and recall of each class that is a label or a prediction.

    Args:
        classes: The class names.
        labels: The ``(N,)`` true class indices.
        predicted: The ``(N,)`` predicted class indices.

    Returns:
        The metrics, lowest recall first.
    """
    label_counts = Counter(labels.tolist())
    predicted_counts = Counter(predicted.tolist())
    correct_counts = Counter(labels[labels == predicted].tolist())
    results = []
    for index in sorted({*label_counts, *predicted_counts}):
        precision, recall = (
            100 * correct_counts[index] / total if total else None
            for total in (predicted_counts[index], label_counts[index])
        )
        results.append(ClassMetrics(classes[index], label_counts[index], precision, recall))
    return sorted(results, key=lambda result: (result.recall is None, result.recall))


def compute_confusions(
    classes: tuple[str, ...], labels: np.ndarray, predicted: np.ndarray
) -> dict[str, Any]:
    """Compute the confusion matrix over the classes that occur.

    It is sparse, since a dense matrix over thousands of classes takes gigabytes.

    Args:
        classes: The class names.
        labels: The ``(N,)`` true class indices.
        predicted: The ``(N,)`` predicted class indices.

    Returns:
        A dict in which row and column indices refer to ``names``.

        - ``names``: the classes that occur.
        - ``fractions``: each non-zero ``(row, column)`` count, divided by its row's total.
        - ``rows``: ``(row, correct count, total, [(column, count, fraction), ...])``.
        - ``pairs``: the most confused ``(A, B, A predicted as B, B predicted as A)``.
    """
    present, indices = np.unique(np.r_[labels, predicted], return_inverse=True)
    names = [classes[label] for label in present]
    rows, columns = indices.reshape(2, -1).tolist()
    counts = Counter(zip(rows, columns, strict=True))
    totals = Counter(rows)
    fractions = {(row, column): count / totals[row] for (row, column), count in counts.items()}
    entries = defaultdict(list)
    pair_counts: Counter[tuple[int, int]] = Counter()
    for (row, column), count in sorted(counts.items()):
        entries[row].append((column, count, fractions[row, column]))
        if row != column:
            pair_counts[min(row, column), max(row, column)] += count
    return {
        "names": names,
        "fractions": fractions,
        "rows": [(row, counts[row, row], totals[row], entries[row]) for row in entries],
        "pairs": [
            (names[first], names[second], counts[first, second], counts[second, first])
            for (first, second), _ in pair_counts.most_common(_MAX_CONFUSED_PAIRS)
        ],
    }


def summarize_evaluation(
    scored: ScoredImages,
    class_metrics: list[ClassMetrics],
    confidence: np.ndarray,
    is_correct: np.ndarray,
) -> list[str]:
    """Describe an evaluation for a reader who is not a specialist.

    Args:
        scored: The evaluation result.
        class_metrics: The result of ``compute_class_metrics``.
        confidence: The ``(N,)`` calibrated probabilities of the predicted classes.
        is_correct: ``(N,)``, whether each prediction is correct.

    Returns:
        The sentences at the top of the report.
    """
    score = scored.score
    value, low, high = score.estimate()
    image_counts = [metrics.image_count for metrics in class_metrics if metrics.image_count]
    if score.primary_metric == MEAN_PER_CLASS:
        majority_baseline = 100 / len(image_counts)
        lines = [f"On average over the classes, the model finds {value:.0f} of every 100 photos."]
    else:
        majority_baseline = 100 * max(image_counts) / len(is_correct)
        lines = [f"The model is right on {value:.0f} of every 100 of these photos."]
    if score.training_overlap:
        lines.append("It has learnt some of them, so expect less on new ones.")
    elif score.training_overlap is None and score.split != OUT_OF_FOLD:
        lines.append("It does not record its training photos, so it may have learnt these.")
    elif score.has_correlated_leakage:
        lines.append("Most classes look like repeats of one photo, so expect less on new ones.")
    else:
        lines.append(f"On others like them, expect between {low:.0f} and {high:.0f}.")
    if low <= majority_baseline < 100:
        lines.append(
            "That is not clearly better than always naming the commonest class "
            f"({majority_baseline:.0f})."
        )
    weakest = class_metrics[0]
    if weakest.recall is not None and weakest.recall < value:
        lines.append(
            f"Its weakest class is {weakest.name}, of whose {weakest.image_count} photos it finds "
            f"{weakest.recall:.0f}%."
        )
    is_confident = confidence >= _HIGH_CONFIDENCE
    if is_confident.sum() >= _MIN_CONFIDENT_COUNT:
        lines.append(
            f"It is at least {_HIGH_CONFIDENCE:.0%} sure of {is_confident.mean():.0%} of the "
            f"photos, and right on {is_correct[is_confident].mean():.0%} of those."
        )
    return [*lines, *scored.notes[:1]]
