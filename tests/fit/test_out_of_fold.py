"""The closed-form out-of-fold scores, against refits by scikit-learn."""

import numpy as np
import torch
from fit.synthetic_embeddings import sample_embeddings
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from dakb_mm.fit.correlated_samples import Fold
from dakb_mm.fit.out_of_fold import compute_out_of_fold_scores
from dakb_mm.fit.ridge import FeatureRidge, GramRidge, compute_centered_gram
from dakb_mm.fit.rows import StandardizedRows


@given(weight=st.floats(0, 0.5), neighbor_count=st.integers(0, 4), is_exact=st.booleans())
def test_scores_with_prior_and_neighbors_match_float64_refits(weight, neighbor_count, is_exact):
    embeddings, labels = sample_embeddings([7, 5, 6], width=9, noise=4)
    zero_shot = torch.rand(18, 3, generator=torch.Generator().manual_seed(0)).softmax(1)
    rows = StandardizedRows(embeddings)
    gram = compute_centered_gram(rows, rows.all_indices)
    ridge = GramRidge(rows, 0.3, gram) if is_exact else FeatureRidge(rows, 0.3, 9)
    folds = [
        Fold([index], [(index + offset + 1) % 18 for offset in range(neighbor_count)])
        for index in range(18)
    ]
    scores = compute_out_of_fold_scores(ridge, torch.from_numpy(labels), zero_shot, folds)

    inputs = embeddings.astype(np.float64)
    prior = weight * zero_shot.double().numpy()
    reference = Ridge(0.3 * inputs.var(0).sum())
    for (index,), neighbors in folds:
        kept = np.setdiff1d(np.arange(18), [index, *neighbors])
        targets = np.eye(3)[labels[kept]]
        base = reference.fit(inputs[kept], targets).predict(inputs[[index]])[0]
        residual = reference.fit(inputs[kept], targets - prior[kept]).predict(inputs[[index]])[0]
        expected = (base - targets.mean(0)) * np.sqrt(1 + 100 / targets.sum(0).clip(1))
        expected += (residual + prior[index] - base) * np.sqrt(1 + 100 / np.bincount(labels))
        actual = scores[0, index] + weight * scores[1, index]
        np.testing.assert_allclose(actual, expected, atol=2e-3)
