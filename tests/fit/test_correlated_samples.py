"""Which samples ``fit_classifier`` holds out together."""

import numpy as np
import pytest
import torch
from fit.synthetic_embeddings import compute_accuracy, make_near_duplicates, sample_embeddings

from dakb_mm.fit import correlated_samples, fit_classifier


@pytest.mark.parametrize("window_size", [16, 4000])
def test_near_duplicates_share_a_fold(window_size, monkeypatch):
    monkeypatch.setattr(correlated_samples, "_WINDOW_SIZE", window_size)
    train_set = make_near_duplicates(*sample_embeddings([10] * 10, width=200, noise=4))
    fit = fit_classifier(*train_set, 10)
    result = fit.cross_validation
    assert torch.equal(result.fold_ids, torch.arange(100).repeat_interleave(4))
    assert result.compute_effective_sample_size() == 100
    assert result.compute_effective_sample_size(3) == 10
    estimate = result.estimate_accuracy()
    accuracy = compute_accuracy(fit, *sample_embeddings([100] * 10, width=200, noise=4, seed=1))
    assert estimate.low < accuracy < estimate.high < 95


def test_one_duplicate_pair_does_not_merge_two_known_groups():
    embeddings, labels = sample_embeddings([20] * 3)
    embeddings[5] = embeddings[4]
    result = fit_classifier(embeddings, labels, 3, np.arange(60) // 5).cross_validation
    assert len(result.fold_ids.unique()) == 12


def test_well_separated_classes_are_not_grouped():
    result = fit_classifier(*sample_embeddings([30] * 3, noise=0.7), 3).cross_validation
    assert result.compute_effective_sample_size() > 80


def test_one_detected_group_per_class_reports_leakage():
    embeddings, labels = make_near_duplicates(*sample_embeddings([1] * 4), count=6)
    fit = fit_classifier(embeddings, labels, 4)
    result = fit.cross_validation
    assert result.compute_effective_sample_size() == 4
    assert result.estimate_accuracy().low < 55
    assert result.has_correlated_leakage
    assert result.compute_calibration().reason
    assert len(result.find_label_errors()) == 0
    assert compute_accuracy(fit, embeddings, labels) == 100


def test_one_known_group_per_class_gives_no_estimate():
    embeddings, labels = make_near_duplicates(*sample_embeddings([1] * 4), count=6)
    result = fit_classifier(embeddings, labels, 4, groups=labels).cross_validation
    assert result.unscorable_classes == [0, 1, 2, 3]
    assert result.estimate_accuracy() is None


def test_weakly_correlated_samples_do_not_inflate_accuracy_estimate():
    scenes, labels = sample_embeddings([4] * 8, width=400, noise=5)
    embeddings = scenes.repeat(3, 0) + 6 * torch.randn(96, 400).numpy()
    fit = fit_classifier(embeddings, labels.repeat(3), 8)
    test_scenes, test_labels = sample_embeddings([100] * 8, width=400, noise=5, seed=1)
    test_embeddings = test_scenes + 6 * torch.randn(800, 400).numpy()
    test_accuracy = compute_accuracy(fit, test_embeddings, test_labels)

    result = fit.cross_validation
    # The noise prevents grouping, so only the held-out neighbours correct the estimate.
    assert len(result.fold_ids.unique()) > 80
    assert (result.optimistic_classes == result.labels).float().mean() > 0.9
    assert result.estimate_accuracy().low < test_accuracy < 70
    assert result.estimate_accuracy().value < test_accuracy + 10
