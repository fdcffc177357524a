"""Plots the charts of ``dakb report`` and ``dakb compare``, each as the content of a PNG file.

The report's charts contain no user text, which its page renders as HTML instead.
"""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..evaluation.functional.intervals import Estimate

_BLUE = "#1f5fa8"
CLASS_COLOURS = ("#d1342f", "#e88a1a", "#2e9a48", "#8e55c0", "#17a9b8")
_RECALLS = np.linspace(0.005, 1, 200)


def _encode_png(figure: Figure) -> bytes:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def plot_training_curves(
    losses: list[float], steps_per_epoch: float, top1_by_epoch: Mapping[int, float]
) -> bytes:
    """Plot the mean training loss and the validation accuracy of each epoch.

    Args:
        losses: The loss of each step.
        steps_per_epoch: The number of ``losses`` in one epoch.
        top1_by_epoch: The top-1 accuracy in per cent, for the epochs that were validated.
    """
    figure = Figure((9, 3), layout="constrained")
    loss_axes, accuracy_axes = figure.subplots(1, 2, sharex=True)
    epochs = (np.arange(len(losses)) // max(steps_per_epoch, 1)).astype(int)
    means = np.bincount(epochs, weights=losses) / np.bincount(epochs)
    loss_axes.plot(np.arange(len(means)) + 1, means, ".-", color=_BLUE)
    loss_axes.set(xlabel="Epoch", ylabel="Training loss")
    loss_axes.set_ylim(bottom=0)
    loss_axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    accuracy_axes.plot(list(top1_by_epoch), list(top1_by_epoch.values()), "o-", color=_BLUE)
    accuracy_axes.set(xlabel="Epoch", ylabel="Top-1 in validation (%)", ylim=(0, 103))
    return _encode_png(figure)


def plot_precision_recall(precisions: list[np.ndarray]) -> bytes:
    """Plot each class's precision-recall curve, and their mean.

    Args:
        precisions: For each class, the precision at the rank of each of its images. The first
            classes are drawn in ``CLASS_COLOURS``.
    """
    curves = np.array(
        [values[np.ceil(_RECALLS * len(values)).astype(int) - 1] for values in precisions]
    )
    figure = Figure((5.5, 4), layout="constrained")
    axes = figure.subplots()
    lines = [np.column_stack([_RECALLS, curve]) for curve in curves]
    opacity = float(np.clip(8 / len(curves), 0.06, 0.5))
    axes.add_collection(LineCollection(lines, colors="grey", linewidths=0.7, alpha=opacity))
    for curve, colour in zip(curves, CLASS_COLOURS, strict=False):
        axes.plot(_RECALLS, curve, color=colour, linewidth=1.3)
    if len(curves) > len(CLASS_COLOURS):
        axes.plot([], [], color="grey", linewidth=0.7, label="Other classes")
    axes.plot(_RECALLS, curves.mean(0), color=_BLUE, linewidth=2.5, label="Mean")
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.03))
    axes.legend(loc="lower left", frameon=False)
    return _encode_png(figure)


def plot_reliability(confidence: np.ndarray, is_correct: np.ndarray) -> bytes:
    """Plot a reliability diagram, and the accuracy and coverage at each confidence threshold.

    Args:
        confidence: The ``(N,)`` probabilities of the predicted classes.
        is_correct: ``(N,)``, whether each prediction is correct.
    """
    figure = Figure((9, 3.4), layout="constrained")
    reliability_axes, coverage_axes = figure.subplots(1, 2)
    order = np.argsort(-confidence, kind="stable")
    bins = np.array_split(order, int(np.clip(len(order) // 25, 1, 10)))
    means = (
        [100 * values[indices].mean() for indices in bins] for values in (confidence, is_correct)
    )
    reliability_axes.plot(
        [0, 100], [0, 100], "--", color="grey", linewidth=1, label="Perfectly calibrated"
    )
    reliability_axes.plot(*means, "o-", color=_BLUE, label="This model", clip_on=False)
    reliability_axes.set(
        xlabel="Stated probability (%)", ylabel="Right (%)", xlim=(0, 100), ylim=(0, 103)
    )
    reliability_axes.legend(loc="lower right", frameon=False)

    thresholds = np.linspace(0, confidence.max(), 100)
    counts = np.searchsorted(-confidence[order], -thresholds, "right")
    accuracy = np.cumsum(is_correct[order])[counts - 1] / counts
    coverage_axes.plot(100 * thresholds, 100 * accuracy, color=_BLUE, label="Right, of those kept")
    coverage_axes.plot(
        100 * thresholds, 100 * counts / len(order), color="grey", label="Photos kept"
    )
    coverage_axes.set(
        xlabel="Lowest probability accepted (%)", ylabel="%", xlim=(0, 100), ylim=(0, 103)
    )
    coverage_axes.legend(loc="lower left", frameon=False)
    return _encode_png(figure)


def plot_confusion_matrix(fractions: dict[tuple[int, int], float], class_count: int) -> bytes:
    """Plot a sparse confusion matrix, with the classes numbered from 1.

    Args:
        fractions: Maps (true, predicted) indices to a fraction of the true class's images.
        class_count: The number of rows and of columns.
    """
    figure = Figure((6.5, 6.5), layout="constrained")
    axes = figure.subplots()
    rows, columns = np.array(list(fractions)).T + 1
    colours = np.where(rows == columns, _BLUE, "#c0392b")
    opacity = 0.3 + 0.7 * np.array(list(fractions.values()))
    size = max(400 / class_count, 1.5) ** 2
    axes.scatter(columns, rows, size, colours, marker="s", alpha=opacity, linewidths=0)
    axes.set(xlim=(0.5, class_count + 0.5), ylim=(class_count + 0.5, 0.5), aspect=1)
    axes.set(xlabel="Predicted class", ylabel="True class")
    return _encode_png(figure)


def plot_gains(rows: Sequence[tuple[str, float, Estimate | None]]) -> bytes:
    """Plot each model's gain over the baseline, with its confidence interval.

    Args:
        rows: Each model's name, top-1 accuracy and gain. The first is the baseline.
    """
    figure = Figure((8, 1 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(0, color="grey", linewidth=1)
    axes.plot(0, 0, "o", color="grey")
    for index, (_, _, gain) in enumerate(rows):
        if gain:
            axes.plot([gain.low, gain.high], [index] * 2, color=_BLUE)
            axes.plot(gain.value, index, "o", color=_BLUE)
    labels = [f"{name[:50]}   {top1:.1f}" for name, top1, _ in rows]
    axes.set_yticks(range(len(rows)), labels, parse_math=False)
    axes.set(xlabel="Top-1 gain in points, with its 95% interval", ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="y", linewidth=0.3)
    return _encode_png(figure)
