"""Cross-validated estimates against the results on an independent test set."""

import numpy as np
import pytest
import torch
from fit.synthetic_embeddings import (
    compute_accuracy,
    compute_logits,
    sample_embeddings,
    sample_wide_embeddings,
)

from dakb_mm.apis.closed_form import score_cross_validation
from dakb_mm.evaluation.functional.calibration import compute_calibration_error
from dakb_mm.fit import fit_classifier
from dakb_mm.fit.selective_prediction import fit_acceptance_rule


def test_nystrom_accuracy_estimate_matches_test_accuracy():
    train_set = sample_embeddings([100] * 10, width=300, noise=5)
    fit = fit_classifier(*train_set, 10, exact_limit=100)
    accuracy = compute_accuracy(fit, *sample_embeddings([300] * 10, width=300, noise=5, seed=1))
    assert 50 < accuracy < 95
    assert fit.cross_validation.estimate_accuracy().value == pytest.approx(accuracy, abs=4)


def test_probabilities_are_calibrated_and_interval_covers_test_accuracy():
    fit = fit_classifier(*sample_embeddings([60] * 10), 10)
    embeddings, labels = sample_embeddings([300] * 10, seed=1)
    assert compute_calibration_error(compute_logits(fit, embeddings), torch.from_numpy(labels)) < 4
    assert fit.cross_validation.compute_effective_sample_size() > 550
    estimate = fit.cross_validation.estimate_accuracy()
    assert estimate.low < compute_accuracy(fit, embeddings, labels) < estimate.high


def test_label_errors_rank_first_and_predict_the_true_class():
    embeddings, true_labels = sample_embeddings([40] * 5, noise=2)
    corrupted = np.arange(0, 200, 20)
    labels = true_labels.copy()
    labels[corrupted] = (labels[corrupted] + 2) % 5
    result = fit_classifier(embeddings, labels, 5).cross_validation
    assert np.isin(corrupted, result.find_label_errors()[:15]).sum() >= 9
    assert (result.top_classes[corrupted, 0].numpy() == true_labels[corrupted]).sum() >= 9


def test_interval_covers_chance_accuracy_on_random_labels():
    miss_count = 0
    for seed in range(30):
        embeddings, labels = sample_wide_embeddings([4] * 5, seed=seed)
        fit = fit_classifier(embeddings, np.random.default_rng(seed).permutation(labels), 5)
        estimate = fit.cross_validation.estimate_accuracy()
        miss_count += not estimate.low <= 20 <= estimate.high
    assert miss_count <= 2


def test_small_separable_classes_get_full_accuracy():
    fit = fit_classifier(*sample_wide_embeddings([5, 4, 5, 4], noise=1), 4)
    assert fit.cross_validation.estimate_accuracy().value == 100


def test_estimates_use_only_randomly_sampled_rows():
    is_randomly_sampled = [index % 3 == 0 for index in range(60)]
    fit = fit_classifier(*sample_wide_embeddings([20] * 3), 3, is_typical=is_randomly_sampled)
    assert score_cross_validation(fit.cross_validation).image_count == 20
    assert fit_acceptance_rule(fit.cross_validation, 0.9).effective_sample_size == 20
