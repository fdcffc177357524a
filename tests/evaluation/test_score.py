"""Metrics from logits, and the accuracy line of a ``Score``."""

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, balanced_accuracy_score, top_k_accuracy_score

from dakb_mm.evaluation.functional.score import (
    MEAN_PER_CLASS,
    OUT_OF_FOLD,
    TOP_1,
    TOP_5,
    Score,
    compute_metrics,
)


@pytest.mark.parametrize("class_count", [5, 6, 12])
def test_metrics_match_scikit_learn(class_count):
    logits = torch.randn(200, class_count)
    labels = np.random.default_rng(0).integers(class_count, size=200)
    expected = {
        TOP_1: 100 * accuracy_score(labels, logits.argmax(1)),
        MEAN_PER_CLASS: 100 * balanced_accuracy_score(labels, logits.argmax(1)),
    }
    if class_count > 5:
        expected[TOP_5] = 100 * top_k_accuracy_score(labels, logits, k=5)
    assert compute_metrics(logits, labels) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("split", "training_overlap", "expected"),
    [
        ("test", 0, "10 held-out images (test)"),
        ("test", None, "10 images (test), not checked against the training photos"),
        ("test", 3, "10 images (test), of which the model has learnt 3"),
        ("train", 10, "10 training images, which says nothing about new photos"),
        (OUT_OF_FOLD, None, "10 training photos, each left out in turn with its repeats"),
    ],
)
def test_line_states_training_overlap(split, training_overlap, expected):
    line = Score(split, 10, {TOP_1: 80.0}, training_overlap).format_line()
    assert line == f"Accuracy (%) on {expected}: top-1 80.0 (95% interval 49.0 to 94.3)"


def test_line_warns_of_correlated_leakage():
    score = Score(OUT_OF_FOLD, 10, {TOP_1: 80.0}, has_correlated_leakage=True)
    assert "expect less" in score.format_line()


def test_line_starts_with_primary_metric_and_its_stored_interval():
    metrics = {TOP_1: 80.0, TOP_5: 90.0, MEAN_PER_CLASS: 60.0}
    intervals = {MEAN_PER_CLASS: [30.0, 85.0]}
    score = Score("val", 10, metrics, intervals=intervals, primary_metric=MEAN_PER_CLASS)
    expected = ": mean over classes 60.0 (95% interval 30.0 to 85.0), top-1 80.0, top-5 90.0"
    assert score.format_line().endswith(expected)


def test_effective_sample_size_replaces_image_count_in_interval():
    correlated = Score(OUT_OF_FOLD, 100, {TOP_1: 80.0}, effective_sample_size=10)
    assert correlated.estimate() == Score("test", 10, {TOP_1: 80.0}).estimate()
