"""Scores a trained model on labelled images, with no config."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.registry import DefaultScope
from mmpretrain.registry import DATASETS
from torch import Tensor
from tqdm import tqdm

from ..checkpoints import ModelMetadata
from ..datasets.base import (
    EmptySplitError,
    IndexedDataset,
    get_class_names,
    get_data_directory,
    get_image_records,
)
from ..datasets.builder import build_dataset, is_indexed_dataset
from ..datasets.custom.annotation_store import FILE_NAME
from ..datasets.custom.own_images import read_image_table
from ..evaluation.functional.intervals import Estimate
from ..evaluation.functional.score import (
    MEAN_PER_CLASS,
    OUT_OF_FOLD,
    TOP_1,
    TOP_5,
    Score,
    compute_metrics,
)
from ..evaluation.multi_label import (
    compute_multi_label_metrics,
    get_label_matrix,
    is_multi_label_dataset,
)
from ..evaluation.scoring import get_label_indices, score_dataset
from ..images import ImageRecord, format_exclusions, inspect_images, require_decodable_images
from ..utils.errors import UserError
from ..utils.registry import require_registered
from .closed_form import score_cross_validation
from .predictor import Predictor

_METRIC_TITLES = {TOP_1: "Top-1", TOP_5: "Top-5", MEAN_PER_CLASS: "Mean over classes"}
# Any other dataset argument could name an arbitrary file, so a checkpoint's value is not used.
_SAFE_DATASET_KEYS = (
    *("type", "data_root", "split", "holdout", "holdout_seed", "label_column"),
    *("data_prefix", "ann_file", "indices"),
)


@dataclass(frozen=True)
class ScoredImages:
    """Holds a model's logits and score on labelled images.

    Attributes:
        paths: The images. Empty for the out-of-fold score of an exported model.
        labels: ``(N,)`` class indices, or ``(N, C)`` indicators if the data is multi-label.
        logits: ``(N, C)``, before the temperature.
        score: The metrics.
        notes: What to show beside the score.
    """

    paths: list[str]
    labels: np.ndarray
    logits: Tensor
    score: Score
    notes: Sequence[str] = ()

    @property
    def accuracies(self) -> dict[str, Estimate]:
        """Each metric by its title, with the primary metric first."""
        return {_METRIC_TITLES[name]: self.score.estimate(name) for name in self.score.metric_names}


def build_stored_dataset(predictor: Predictor, split: str = "test", **changes: Any) -> Any:
    """Build the dataset that a model's training config names for ``split``.

    Args:
        predictor: The model. Its training images are left out of the dataset.
        split: ``'test'`` or ``'val'``.
        **changes: Dataset arguments such as ``data_root``. None keeps the stored value.
    """
    metadata = predictor.record.metadata
    stored = metadata.get_dataset_config(split)
    if not stored:
        raise UserError(
            f"{predictor.path} has no {split} data on record: give `dakb test` a config"
        )
    require_registered(stored["type"], DATASETS)
    config = {key: stored[key] for key in _SAFE_DATASET_KEYS if key in stored}
    config |= {key: str(value) for key, value in changes.items() if value is not None}
    if not config.get("data_root") and is_indexed_dataset(config):
        raise EmptySplitError(f"{predictor.path} came without its images: give --data-root")
    if "://" in repr(config):
        raise UserError(f"cannot read {stored['type']} data from here: give `dakb test` a config")
    root = get_data_directory(config["data_root"]) if config.get("data_root") else None
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        dataset = build_dataset(config, metadata.images.relocate(root).seen, predictor.classes)
    if get_class_names(dataset) not in ((), predictor.classes):
        raise UserError("the data's classes are not the model's: give its own --data-root")
    return dataset


def score_model(
    predictor: Predictor, data_root: str | Path | None = None, label_column: str | None = None
) -> ScoredImages:
    """Score a model on the images at ``data_root``, or else on those that its training scored.

    If a closed-form fit was trained on every image, the result is its out-of-fold score.
    """
    metadata = predictor.record.metadata
    can_use_out_of_fold = predictor.cross_validation is not None and data_root is None
    splits = [score.split for score in predictor.record.evaluation.scores]
    if can_use_out_of_fold and (splits == [OUT_OF_FOLD] or not metadata.images.root):
        return _score_out_of_fold(predictor)
    try:
        dataset = build_stored_dataset(predictor, data_root=data_root, label_column=label_column)
    except EmptySplitError as error:
        if can_use_out_of_fold:
            return _score_out_of_fold(predictor)
        if predictor.cross_validation is None:
            raise UserError(str(error)) from error
        raise UserError(f"{error}, or leave --data-root out for its out-of-fold score") from error

    has_multiple_labels = is_multi_label_dataset(dataset)
    if has_multiple_labels and not predictor.is_multi_label:
        raise UserError(f"the data is multi-label, and {predictor.path} predicts one label")
    images = get_image_records(dataset)
    require_decodable_images(images)
    progress = tqdm(images, desc="Scoring", unit="image", delay=2, leave=False)
    logits = predictor.compute_logits(image.source for image in progress)
    metrics = {}
    if predictor.is_multi_label:
        label_matrix = get_label_matrix(dataset, logits.shape[1])
        probabilities = predictor.inference_model.compute_probabilities(logits)
        metrics = compute_multi_label_metrics(probabilities, label_matrix)
        labels = label_matrix.numpy()
    if not has_multiple_labels:
        labels = get_label_indices(metadata, dataset)
        metrics = compute_metrics(logits, labels) | metrics
    score = score_dataset(metadata, dataset, "test", metrics)
    notes = []
    if isinstance(dataset, IndexedDataset):
        notes = format_exclusions(dataset.left_out) + _describe_annotations(dataset.data_root)
    return ScoredImages([image.name for image in images], labels, logits, score, notes)


def _score_out_of_fold(predictor: Predictor) -> ScoredImages:
    result = predictor.cross_validation
    score = score_cross_validation(result)
    if result is None or score is None:
        raise UserError(f"{predictor.path} has no accuracy on record: give --data-root")
    metadata = predictor.record.metadata
    indices = result.is_counted.nonzero().flatten()
    paths = []
    if metadata.images.root:
        paths = [metadata.images.train[index].path for index in indices.tolist()]
    logits = result.reconstruct_logits(len(predictor.classes))[indices]
    notes = _describe_data_changes(metadata) or _describe_annotations(metadata.images.root)
    return ScoredImages(paths, result.labels[indices].numpy(), logits, score, notes)


def _describe_annotations(root: str | Path | None) -> list[str]:
    if not root or not Path(root, FILE_NAME).is_file():
        return []
    return [f"The labels include the decisions in {Path(root, FILE_NAME)}."]


def _describe_data_changes(metadata: ModelMetadata) -> list[str]:
    """Return a note if the data directory no longer holds the training images and labels."""
    config = metadata.get_dataset_config("train") or {}
    root = metadata.images.root
    if not root or config.get("type") != "OwnImages":
        return []
    try:
        table = read_image_table(Path(config["data_root"]).expanduser(), config.get("label_column"))
    except (UserError, OSError):
        return [f"The images are no longer in {root}: this score is from training."]
    stored = metadata.images.train
    has_pixel_digests = not stored or bool(stored[0].identity.pixels)  # Format 2 stored none.

    def get_labelled_digests(images: Sequence[ImageRecord]) -> set[tuple[str, str | None]]:
        return {
            (
                identity.pixels if has_pixel_digests and identity.pixels else identity.digest,
                image.label,
            )
            for identity, image in zip(inspect_images(images), images, strict=True)
        }

    changes = get_labelled_digests(stored) ^ get_labelled_digests(table.splits.get("train", []))
    if not changes:
        return []
    count = len({digest for digest, _ in changes})
    return [
        f"{count} image(s) have been added, removed or relabelled since training, and this score "
        "is from before that: train again, or score new images with --data-root."
    ]
