"""Turns metrics on a dataset into a ``Score``. Every command, and the runner, scores through it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..checkpoints import ModelMetadata
from ..datasets.base import IndexedDataset, get_data_directory, get_image_records
from ..images import find_originals
from .functional.intervals import compute_mean_class_accuracy
from .functional.score import MEAN_PER_CLASS, TOP_1, Score, is_class_imbalanced


def get_label_indices(metadata: ModelMetadata, dataset: IndexedDataset) -> np.ndarray:
    """Return the ``(N,)`` labels of a dataset, as indices into the model's classes."""
    indices = {name: index for index, name in enumerate(metadata.class_names)}
    return np.array([indices[str(image.label)] for image in get_image_records(dataset)])


def score_dataset(
    metadata: ModelMetadata, dataset: Any, split: str, metrics: Mapping[str, Any]
) -> Score:
    """Attach intervals to metrics, and check the scored images against the training images.

    Args:
        metadata: Of the scored model.
        dataset: The scored dataset, of any MMPretrain type.
        split: Its role in the run, used if the dataset has no ``split`` attribute.
        metrics: From ``compute_metrics`` or an MM evaluator. Values other than numbers are dropped.

    Returns:
        The score. Its split is ``'val'`` if every image validated the model, whatever its name.
    """
    numbers = {
        name: float(value) for name, value in metrics.items() if isinstance(value, int | float)
    }
    split = getattr(dataset, "split", None) or split
    images = get_image_records(dataset)
    if not images:
        return Score(split, len(dataset), numbers)

    labels = np.array([str(image.label) for image in images])
    intervals = {}
    primary_metric = TOP_1
    if MEAN_PER_CLASS in numbers:
        # The interval depends only on the mean and on the class sizes.
        accuracies = np.full(len(labels), numbers[MEAN_PER_CLASS] / 100)
        estimate = compute_mean_class_accuracy(labels, accuracies)
        intervals[MEAN_PER_CLASS] = [estimate.low, estimate.high]
        if is_class_imbalanced(labels):
            primary_metric = MEAN_PER_CLASS

    data_root = getattr(dataset, "data_root", None)
    known_images = metadata.images.relocate(get_data_directory(data_root) if data_root else None)
    overlap = sum(map(bool, find_originals(images, known_images.seen)))
    return Score(
        split="val" if all(find_originals(images, known_images.val)) else split,
        image_count=len(dataset),
        metrics=numbers,
        training_overlap=overlap if overlap or known_images.is_complete else None,
        intervals=intervals,
        primary_metric=primary_metric,
    )
