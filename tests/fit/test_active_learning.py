"""The samples that active learning selects, before and after the first fit."""

import torch
from fit.synthetic_embeddings import compute_logits, sample_wide_embeddings

from dakb_mm.fit import fit_classifier
from dakb_mm.fit.active_learning import project_embeddings, select_samples


def test_first_batch_covers_every_class_of_imbalanced_pool():
    embeddings, labels = sample_wide_embeddings([200, 100, 20, 12], noise=2)
    active_indices, random_indices = select_samples(project_embeddings(embeddings, ()), 8, None, 0)
    assert len(set(active_indices)) == 8
    assert not random_indices
    assert set(labels[active_indices]) == {0, 1, 2, 3}


def test_later_batch_has_new_class_low_margins_and_random_fraction():
    fit = fit_classifier(*sample_wide_embeddings([10, 10, 0], noise=2), 3)
    embeddings, labels = sample_wide_embeddings([99, 99, 30], noise=2, seed=1)
    points = project_embeddings(embeddings, ())
    logits = compute_logits(fit, embeddings)
    is_ood = fit.ood_detector.is_ood(torch.from_numpy(embeddings), logits)

    active_indices, random_indices = select_samples(points, 20, (logits, is_ood), 0)
    assert len(set(active_indices + random_indices)) == 20
    assert len(random_indices) == 4
    assert labels[active_indices[0]] == 2
    margins = (logits[:, 0] - logits[:, 1]).abs()
    assert margins[active_indices].median() < margins.quantile(0.25)

    active_indices, random_indices = select_samples(points[:3], 20, (logits[:3], is_ood[:3]), 0)
    assert sorted(active_indices + random_indices) == [0, 1, 2]
