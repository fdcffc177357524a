"""Confidence intervals and precision, against independent references."""

import math
from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import average_precision_score, balanced_accuracy_score

from dakb_mm.evaluation.functional.intervals import (
    compute_mean_class_accuracy,
    compute_paired_difference,
    compute_precision_at_hits,
    compute_wilson_interval,
)


@given(success_count=st.integers(0, 50), failure_count=st.integers(1, 50))
@example(success_count=7, failure_count=0)
def test_wilson_interval_matches_closed_form(success_count, failure_count):
    trial_count = success_count + failure_count
    z = NormalDist().inv_cdf(0.975)
    denominator = trial_count + z**2
    center = (success_count + z**2 / 2) / denominator
    half_width = z * math.sqrt(success_count * failure_count / trial_count + z**2 / 4) / denominator
    fraction = success_count / trial_count
    expected = 100 * np.array([fraction, center - half_width, center + half_width])
    assert compute_wilson_interval(fraction, trial_count) == pytest.approx(expected, abs=1e-9)


@given(st.integers(0, 2**31))
def test_precision_and_mean_class_accuracy_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    labels = np.r_[0:3, rng.integers(0, 3, 30)]
    predictions = rng.integers(0, 3, 33)
    tied_scores = rng.integers(0, 6, 33) / 6
    precision = compute_precision_at_hits(tied_scores, labels == 0).mean()
    assert precision == pytest.approx(average_precision_score(labels == 0, tied_scores))
    accuracy = compute_mean_class_accuracy(labels, labels == predictions).value
    assert accuracy == pytest.approx(100 * balanced_accuracy_score(labels, predictions))


def test_paired_interval_matches_paired_t_test():
    first, second = np.random.default_rng(0).random((2, 2000)) < [[0.8], [0.7]]
    expected = stats.ttest_rel(100.0 * first, 100.0 * second).confidence_interval()
    assert compute_paired_difference(first, second)[1:] == pytest.approx(expected, abs=0.01)


def test_identical_predictions_get_rule_of_three_interval():
    is_correct = [True, False] * 30
    assert compute_paired_difference(is_correct, is_correct) == (0, -5, 5)
