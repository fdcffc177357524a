"""``fit_classifier`` against explicit refits, and on degenerate and invalid inputs."""

from unittest import mock

import numpy as np
import pytest
import torch
from fit.synthetic_embeddings import (
    compute_accuracy,
    compute_is_correct,
    compute_logits,
    sample_embeddings,
    sample_wide_embeddings,
)
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from dakb_mm.apis.closed_form import score_cross_validation
from dakb_mm.evaluation.functional.score import MEAN_PER_CLASS
from dakb_mm.fit import classifier, fit_classifier, rows
from dakb_mm.ops.zero_shot import compute_zero_shot_probabilities
from dakb_mm.utils.errors import UserError


def compute_reference_logits(fit, embeddings, train_mask, queries):
    """Predict ``queries`` with scikit-learn's float64 ridge, fitted on ``train_mask`` alone."""
    result = fit.cross_validation
    embeddings = embeddings.astype(float)
    targets = np.eye(len(fit.bias))[result.labels.numpy()[train_mask]]
    model = Ridge(result.penalty * embeddings.var(0).sum()).fit(embeddings[train_mask], targets)
    gains = np.sqrt(1 + 100 / targets.sum(0).clip(1))
    scores = model.predict(queries.astype(float)).reshape(len(queries), -1) - targets.mean(0)
    return result.logit_scale * gains * scores


def assert_matches_refits(fit, embeddings, tolerance=2e-3):
    """Compare up to a per-class offset, which all folds and the final classifier must share."""
    result = fit.cross_validation
    tolerances = {"atol": tolerance * result.logit_scale * 10, "rtol": tolerance}
    queries = embeddings[::-1] * 0.7 + embeddings * 0.4
    reference = compute_reference_logits(fit, embeddings, slice(None), queries)
    differences = compute_logits(fit, queries).numpy() - reference
    offsets = differences.mean(0)
    np.testing.assert_allclose(differences, np.broadcast_to(offsets, reference.shape), **tolerances)
    log_sizes = np.log(np.bincount(result.labels))
    centered_log_sizes = log_sizes - log_sizes.mean()
    assert np.linalg.matrix_rank(np.c_[offsets, centered_log_sizes], tolerances["atol"]) <= 1

    expected = np.zeros((len(embeddings), len(fit.bias)))
    for fold_id in result.fold_ids.unique():
        mask = (result.fold_ids == fold_id).numpy()
        expected[mask] = compute_reference_logits(fit, embeddings, ~mask, embeddings[mask])
    expected = torch.from_numpy(expected + offsets).float()
    top_logits = expected.gather(1, result.top_classes)
    label_logits = expected[range(len(expected)), result.labels]
    torch.testing.assert_close(result.top_logits, top_logits, **tolerances)
    torch.testing.assert_close(result.top_logits[:, 0], expected.amax(1), **tolerances)
    torch.testing.assert_close(result.label_logits, label_logits, **tolerances)
    torch.testing.assert_close(result.log_sum_exp, expected.logsumexp(1), **tolerances)


def fit_without_neighbors(*args, **kwargs):
    """Hold out groups alone, so that ``fold_ids`` tells the reference which rows to exclude."""
    with mock.patch.object(classifier, "ESTIMATE_RADIUS", 0):
        return fit_classifier(*args, **kwargs)


@given(
    class_sizes=st.lists(st.integers(1, 6), min_size=2, max_size=12),
    width=st.sampled_from([5, 30, 1500]),
    group_count=st.integers(2, 12),
    scale=st.sampled_from([1e-3, 1, 300]),
)
def test_out_of_fold_logits_match_refits_without_each_group(class_sizes, width, group_count, scale):
    embeddings, labels = sample_embeddings(class_sizes, width)
    groups = np.random.default_rng(0).permutation(len(labels)) % group_count * 7 - 3
    fit = fit_without_neighbors(embeddings * scale, labels, len(class_sizes), groups)
    fold_ids = fit.cross_validation.fold_ids
    assert all(len(fold_ids[groups == group].unique()) == 1 for group in groups)
    assert_matches_refits(fit, embeddings * scale)


def test_nystrom_fit_is_exact_when_landmarks_span_the_rows():
    embeddings, labels = sample_embeddings([20] * 4, width=8, noise=1)
    embeddings = embeddings @ np.random.default_rng(0).normal(size=(8, 100)).astype(np.float32)
    fit = fit_without_neighbors(embeddings, labels, 4, np.arange(80) // 2, exact_limit=40)
    assert_matches_refits(fit, embeddings, tolerance=0.01)


@pytest.mark.parametrize("exact_limit", [20, 6000])
def test_rows_are_read_in_blocks_and_not_modified(exact_limit, monkeypatch, tmp_path):
    embeddings, labels = sample_embeddings([20] * 5, width=200)
    expected = fit_classifier(embeddings, labels, 5, exact_limit=exact_limit)
    np.save(tmp_path / "rows.npy", embeddings)
    memory_map = np.load(tmp_path / "rows.npy", mmap_mode="r")
    read_sizes = []

    class RecordingRows:
        shape = embeddings.shape

        def __getitem__(self, indices):
            read_sizes.append(len(indices))
            return memory_map[indices]

    monkeypatch.setattr(rows, "_MAX_BLOCK_VALUES", 1000)
    actual = fit_classifier(RecordingRows(), labels, 5, exact_limit=exact_limit)
    assert max(read_sizes) <= 40
    assert np.array_equal(embeddings, np.load(tmp_path / "rows.npy"))
    torch.testing.assert_close(actual.weight, expected.weight, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(
        actual.cross_validation.top_logits,
        expected.cross_validation.top_logits,
        atol=1e-3,
        rtol=1e-3,
    )
    assert actual.ood_detector.threshold == pytest.approx(expected.ood_detector.threshold, abs=1e-3)


def test_fit_is_independent_of_global_random_state_and_autocast():
    embeddings, labels = sample_embeddings([20] * 3, width=1100)
    first = fit_classifier(embeddings, labels, 3, exact_limit=30)
    random_state = torch.manual_seed(1).get_state()
    with torch.autocast("cpu"):
        second = fit_classifier(embeddings, labels, 3, exact_limit=30)
    assert torch.equal(first.weight, second.weight)
    assert torch.equal(first.ood_detector.codes, second.ood_detector.codes)
    assert torch.equal(random_state, torch.get_rng_state())


def test_empty_and_single_sample_classes_get_no_estimate():
    embeddings, labels = sample_embeddings([20, 0, 1, 20, 0], noise=1)
    fit = fit_classifier(embeddings, labels, 5)
    result = fit.cross_validation
    assert result.unscorable_classes == [2]
    assert result.estimate_accuracy(1) is None
    assert result.estimate_accuracy(2) is None
    assert result.estimate_accuracy().value == compute_accuracy(fit, embeddings, labels) == 100
    assert compute_logits(fit, embeddings).softmax(1)[:, [1, 4]].max() < 1e-9


@pytest.mark.parametrize("is_one_group", [False, True])
@pytest.mark.parametrize("width", [2, 40])
@pytest.mark.parametrize(("class_sizes", "noise"), [([1], 1), ([5], 1), ([1, 1], 1), ([4, 4], 0)])
def test_degenerate_inputs_give_finite_results(class_sizes, noise, width, is_one_group):
    embeddings, labels = sample_embeddings(class_sizes, width, noise)
    if not noise:
        embeddings = np.zeros_like(embeddings)
    groups = np.zeros_like(labels) if is_one_group else None
    fit = fit_classifier(embeddings, labels, len(class_sizes), groups)
    logits = compute_logits(fit, embeddings)
    ood_scores = fit.ood_detector.compute_scores(torch.from_numpy(embeddings), logits)
    for tensor in (fit.weight, fit.bias, fit.cross_validation.log_sum_exp, ood_scores):
        assert tensor.isfinite().all()


def test_minority_classes_keep_their_recall():
    fit = fit_classifier(*sample_embeddings([40, 3] * 4, width=400, noise=4), 8)
    minority_set = sample_embeddings([0, 50] * 4, width=400, noise=4, seed=1)
    assert compute_accuracy(fit, *minority_set) > 50


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rows": np.zeros((0, 4))}, r"non-empty shape \(N, D\), not \(0, 4\)"),
        ({"rows": np.array([[1.0], [np.nan]])}, "image 1 is not finite"),
        ({"labels": [0]}, "labels must hold one integer"),
        ({"labels": [0, 2]}, "from 0 to 1, not 0 to 2"),
        ({"groups": ["a", "b"]}, "groups must hold one integer"),
    ],
)
def test_invalid_argument_raises_user_error(overrides, message):
    kwargs = {"rows": np.eye(2), "labels": [0, 1], "num_classes": 2} | overrides
    with pytest.raises(UserError, match=message):
        fit_classifier(**kwargs)


def test_concatenated_embeddings_are_invariant_to_scale():
    embeddings, labels = sample_embeddings([10] * 3, width=50, noise=4)
    scaled = embeddings * np.repeat(np.float32([30, 1, 1000]), [20, 20, 10])
    fit = fit_classifier(embeddings, labels, 3, part_widths=(20, 20))
    scaled_fit = fit_classifier(scaled, labels, 3, part_widths=(20, 20))
    expected = compute_logits(fit, embeddings)
    torch.testing.assert_close(compute_logits(scaled_fit, scaled), expected, atol=0.02, rtol=0)
    assert not fit.weight[:, 40:].any()


def sample_text_aligned_embeddings(class_sizes, seed):
    """Sample noisy embeddings that end in a perturbed one-hot vector of their class."""
    embeddings, labels = sample_wide_embeddings(class_sizes, noise=7, seed=seed)
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(len(labels), len(class_sizes), generator=generator)
    aligned = torch.eye(len(class_sizes))[labels] + 0.3 * noise
    return np.hstack([embeddings, aligned.numpy()]), labels


def test_zero_shot_prior_is_used_only_if_class_names_are_informative():
    train_set = sample_text_aligned_embeddings([4] * 10, seed=0)
    embeddings, labels = sample_text_aligned_embeddings([50] * 10, seed=1)

    def fit_and_test(text_embeddings):
        fit = fit_classifier(*train_set, 10, part_widths=[200], name_vectors=text_embeddings)
        logits = compute_logits(fit, embeddings)
        if text_embeddings is not None:
            prior = compute_zero_shot_probabilities(torch.from_numpy(embeddings), text_embeddings)
            logits = logits + fit.name_gain * prior
        return fit.cross_validation, logits.argmax(1).numpy() == labels

    _, baseline_is_correct = fit_and_test(None)
    result, is_correct = fit_and_test(8 * torch.eye(10))
    assert is_correct.mean() > baseline_is_correct.mean() + 0.2
    assert result.top1_without_zero_shot < result.estimate_accuracy().value
    assert result.estimate_accuracy().low < 100 * is_correct.mean()

    shuffled_result, shuffled_is_correct = fit_and_test(8 * torch.eye(10).roll(1, 0))
    assert shuffled_result.zero_shot_weight == 0
    assert (shuffled_is_correct == baseline_is_correct).all()


def test_class_prior_controls_minority_class_recall():
    train_set = sample_wide_embeddings([200, 5], noise=5)
    embeddings, labels = sample_wide_embeddings([200, 200], noise=5, seed=1)

    def compute_recalls(fit):
        return np.bincount(labels, compute_is_correct(fit, embeddings, labels)) / 200

    uniform_fit = fit_classifier(*train_set, 2)
    skewed_fit = fit_classifier(*train_set, 2, class_shares=torch.tensor([200.0, 5]))
    assert compute_recalls(uniform_fit).min() > 0.7
    assert compute_recalls(skewed_fit)[1] < compute_recalls(uniform_fit)[1] - 0.3
    score = score_cross_validation(uniform_fit.cross_validation)
    assert score.primary_metric == MEAN_PER_CLASS
    assert score.format_line().split(": ")[1].startswith("mean over classes")
    assert len(uniform_fit.cross_validation.find_label_errors()) < 3
