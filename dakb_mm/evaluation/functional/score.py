"""A model's metrics on one set of images, with what is known about that set."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from .intervals import Estimate, compute_mean_class_accuracy, compute_wilson_interval

# The ``split`` of a cross-validation score. Checkpoints store this value.
OUT_OF_FOLD = "left out"
TOP_1 = "accuracy/top1"
TOP_5 = "accuracy/top5"
MEAN_PER_CLASS = "accuracy/mean_per_class"
MEAN_AP = "multi-label/mAP"
MACRO_PRECISION = "multi-label/precision"
MACRO_RECALL = "multi-label/recall"
MACRO_F1 = "multi-label/f1-score"
_METRIC_TITLES = {TOP_1: "top-1", TOP_5: "top-5", MEAN_PER_CLASS: "mean over classes"}
# Beyond this ratio of class sizes, top-1 says little about the small classes.
_MAX_BALANCED_RATIO = 3


def is_class_imbalanced(labels: np.ndarray) -> bool:
    """Return whether the largest class in ``(N,)`` labels is over three times the smallest."""
    counts = np.unique(labels, return_counts=True)[1]
    return bool(len(counts) and counts.max() > _MAX_BALANCED_RATIO * counts.min())


def compute_metrics(logits: Tensor, labels: np.ndarray) -> dict[str, float]:
    """Compute top-1, the mean over classes and, with over five classes, top-5.

    Args:
        logits: ``(N, C)``, on the CPU.
        labels: ``(N,)`` class indices.

    Returns:
        Each metric in per cent, under MMPretrain's name for it.
    """
    is_correct = logits.argmax(1).numpy() == labels
    metrics = {TOP_1: 100 * float(is_correct.mean())}
    if logits.shape[1] > 5:
        label_logits = logits[np.arange(len(labels)), labels]
        ranks = (logits > label_logits[:, None]).sum(1)
        metrics[TOP_5] = 100 * float((ranks < 5).double().mean())
    metrics[MEAN_PER_CLASS] = compute_mean_class_accuracy(labels, is_correct).value
    return metrics


@dataclass(frozen=True)
class Score:
    """Holds a model's metrics on one set of images.

    Attributes:
        split: ``'val'``, ``'test'``, ``'train'``, ``'new'`` for unsplit data, or ``OUT_OF_FOLD``.
        image_count: The number of scored images.
        metrics: Each metric in per cent.
        training_overlap: How many of the images the model was trained on. None if unknown.
        effective_sample_size: Given if the images are correlated.
        has_correlated_leakage: Whether images correlated with a held-out fold stayed in the fit.
        intervals: The 95% interval of each metric for which Wilson's on ``image_count`` is wrong.
        primary_metric: Top-1 or, for class-imbalanced data, the mean over classes.
    """

    split: str
    image_count: int
    metrics: Mapping[str, float]
    training_overlap: int | None = None
    effective_sample_size: float | None = None
    has_correlated_leakage: bool = False
    intervals: Mapping[str, list[float]] = field(default_factory=dict)
    primary_metric: str = TOP_1

    @property
    def metric_names(self) -> list[str]:
        """The keys of ``metrics``, with the primary metric first."""
        return sorted(self.metrics, key=lambda name: name != self.primary_metric)

    def estimate(self, metric: str | None = None) -> Estimate:
        """Return a metric, by default the primary one, with its 95% interval."""
        metric = metric or self.primary_metric
        value = self.metrics[metric]
        if metric in self.intervals:
            return Estimate(value, *self.intervals[metric])
        return compute_wilson_interval(value / 100, self.effective_sample_size or self.image_count)

    def describe_images(self) -> str:
        """Describe the scored images. They are called held out only if none was trained on."""
        count = self.image_count
        if self.has_correlated_leakage:
            return (
                f"{count} training photos, each left out in turn but not its look-alikes, "
                "so expect less"
            )
        if self.split == OUT_OF_FOLD:
            return f"{count} training photos, each left out in turn with its repeats"
        if self.training_overlap == 0:
            return f"{count} held-out images ({self.split})"
        if self.training_overlap is None:
            return f"{count} images ({self.split}), not checked against the training photos"
        if self.training_overlap == count:
            return f"{count} training images, which says nothing about new photos"
        return (
            f"{count} images ({self.split}), of which the model has learnt {self.training_overlap}"
        )

    def format_line(self) -> str:
        """Format the accuracy line that the commands print. Users' scripts parse its wording."""
        entries = []
        for name in self.metric_names:
            default_title = name.removeprefix("accuracy/").removeprefix("multi-label/")
            default_title = default_title.replace("top", "top-")
            entry = f"{_METRIC_TITLES.get(name, default_title)} {self.metrics[name]:.1f}"
            if name == self.primary_metric:
                estimate = self.estimate()
                entry += f" (95% interval {estimate.low:.1f} to {estimate.high:.1f})"
            entries.append(entry)
        return f"Accuracy (%) on {self.describe_images()}: {', '.join(entries)}"
