"""Scores of datasets: their intervals, and their overlap with the training images."""

import numpy as np
import pytest
from helpers import CLASSES, write_images

from dakb_mm.checkpoints import ModelMetadata, TrainingImages
from dakb_mm.datasets.base import get_image_records
from dakb_mm.datasets.custom.own_images import OwnImages
from dakb_mm.evaluation.functional.intervals import compute_mean_class_accuracy
from dakb_mm.evaluation.functional.score import MEAN_PER_CLASS, TOP_1, Score
from dakb_mm.evaluation.scoring import get_label_indices, score_dataset

METRICS = {TOP_1: 50.0, MEAN_PER_CLASS: 40.0}


@pytest.fixture(scope="module")
def dataset(image_root):
    return OwnImages(str(image_root), "test")


@pytest.mark.parametrize(
    ("role", "count", "is_complete", "expected"),
    [
        ("train", 0, True, 0),
        ("train", 0, False, None),
        ("train", 2, False, 2),
        ("inherited", 4, True, 4),
        ("val", 4, True, 0),
    ],
)
def test_overlap_counts_training_and_inherited_images(dataset, role, count, is_complete, expected):
    images = TrainingImages(**{role: get_image_records(dataset)[:count]}, is_complete=is_complete)
    score = score_dataset(ModelMetadata(images=images), dataset, "val", METRICS)
    assert score.training_overlap == expected
    assert score.split == "test"
    assert score.image_count == 9
    assert score.primary_metric == TOP_1


def test_validation_images_are_reported_as_validation_split(dataset):
    metadata = ModelMetadata(images=TrainingImages(val=get_image_records(dataset)))
    assert score_dataset(metadata, dataset, "test", METRICS).split == "val"


def test_imbalanced_dataset_has_mean_class_accuracy_as_primary_metric(tmp_path):
    write_images(tmp_path, {"train": 2, "val": 1, "test": 2})
    write_images(tmp_path, {"test": 7}, CLASSES[:1])
    dataset = OwnImages(str(tmp_path), "test")
    metadata = ModelMetadata(classes=CLASSES)
    labels = get_label_indices(metadata, dataset)
    expected = compute_mean_class_accuracy(labels, np.arange(len(labels)) % 3 == 0)
    score = score_dataset(metadata, dataset, "test", {**METRICS, MEAN_PER_CLASS: expected.value})
    assert score.primary_metric == MEAN_PER_CLASS
    assert score.estimate() == pytest.approx(expected)


def test_label_indices_follow_class_order_of_model(dataset):
    labels = get_label_indices(ModelMetadata(classes=CLASSES[::-1]), dataset)
    assert labels.tolist() == [2, 2, 2, 1, 1, 1, 0, 0, 0]


def test_dataset_without_image_files_keeps_only_numeric_metrics():
    metrics = {TOP_1: 50, "confusion_matrix/result": np.eye(2)}
    assert score_dataset(ModelMetadata(), range(4), "val", metrics) == Score("val", 4, {TOP_1: 50})
