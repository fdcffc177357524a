from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from dakb_mm.apps.compare.records import ModelCost, RunRecord
from dakb_mm.apps.compare.study import StudyRow
from dakb_mm.apps.compare.summary import summarize_rows


def build_result(is_correct_by_seed, order):
    labels = {str(image): image % 3 for image in order}
    runs = [
        RunRecord(
            {str(image): bool(is_correct[image]) for image in order},
            labels,
            1,
            None,
            ModelCost(*[1] * 5),
        )
        for is_correct in is_correct_by_seed
    ]
    return StudyRow("row", Path()), runs


def test_gain_interval_pairs_by_image_and_counts_each_image_once():
    baseline, model = np.random.default_rng(0).random((2, 3, 900)) < [[[0.6]], [[0.7]]]
    first, second = summarize_rows(
        [build_result(baseline, range(900)), build_result(model, range(900)[::-1])], None
    )
    expected = stats.ttest_rel(100 * model.mean(0), 100 * baseline.mean(0)).confidence_interval()
    assert first.gain is None
    assert second.gain[1:] == pytest.approx(tuple(expected), abs=0.01)
    assert second.top1 == pytest.approx(100 * model.mean())
    assert second.top1_std == pytest.approx(100 * model.mean(1).std(ddof=1))


def test_row_without_randomness_has_no_standard_deviation():
    (row,) = summarize_rows([build_result([[1, 0, 1]] * 3, range(3))], None)
    assert (row.seed_count, row.top1_std) == (3, None)
