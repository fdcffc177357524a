"""The precision that an acceptance rule guarantees."""

import pytest
from fit.synthetic_embeddings import compute_is_correct, compute_logits, sample_wide_embeddings
from scipy.stats import beta

from dakb_mm.fit import fit_classifier
from dakb_mm.fit.selective_prediction import fit_acceptance_rule


def test_accepted_predictions_meet_target_precision():
    embeddings, labels = sample_wide_embeddings([900] * 4, noise=5, seed=99)
    precisions = []
    for seed in range(10):
        fit = fit_classifier(*sample_wide_embeddings([100] * 4, noise=5, seed=seed), 4)
        rule = fit_acceptance_rule(fit.cross_validation, 0.95)
        top_two = compute_logits(fit, embeddings).topk(2).values
        is_accepted = (top_two[:, 0] - top_two[:, 1] >= rule.margin).numpy()
        is_correct = compute_is_correct(fit, embeddings, labels)
        assert is_correct.mean() < 0.93
        assert is_accepted.mean() > 0.2
        precisions.append(is_correct[is_accepted].mean())
    assert sum(precision >= 0.95 for precision in precisions) >= 9
    assert not rule.accepts(99, is_ood=True)

    result = fit.cross_validation
    is_accepted = result.conservative_margins >= rule.margin
    error_count = int((result.conservative_classes != result.labels)[is_accepted].sum())
    assert beta.ppf(0.9, error_count + 1, int(is_accepted.sum()) - error_count) <= 0.05


def test_small_sample_reports_required_sample_size():
    fit = fit_classifier(*sample_wide_embeddings([20] * 2, noise=2), 2)
    rule = fit_acceptance_rule(fit.cross_validation, 0.98)
    assert rule.coverage == 0
    assert rule.required_sample_size == 114
    assert rule.max_precision == pytest.approx(0.1 ** (1 / 40))
    assert "at least 114" in rule.describe()
    assert "These 40 can establish 94.4%" in rule.describe()
