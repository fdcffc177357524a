"""The OOD detector's error rates, size and nearest-neighbour search."""

import numpy as np
import pytest
import torch
from fit.synthetic_embeddings import compute_logits, make_near_duplicates, sample_embeddings

from dakb_mm.fit import OODDetector, fit_classifier


@pytest.mark.parametrize("duplicate_count", [1, 3])
def test_detector_flags_ood_samples_with_few_false_positives(duplicate_count):
    train_set = make_near_duplicates(*sample_embeddings([40] * 5, 1200), duplicate_count)
    fit = fit_classifier(*train_set, 5)
    in_distribution, _ = make_near_duplicates(*sample_embeddings([100] * 5, 1200, seed=1), 1)
    unseen_class, _ = sample_embeddings([0] * 5 + [50], 1200, seed=2)

    def compute_ood_rate(embeddings):
        logits = compute_logits(fit, embeddings)
        return fit.ood_detector.is_ood(torch.tensor(embeddings), logits).float().mean()

    assert 0.01 < compute_ood_rate(in_distribution) < 0.1
    assert compute_ood_rate(unseen_class) > 0.95
    assert compute_ood_rate(np.zeros_like(in_distribution[:1])) == 1
    assert compute_ood_rate(-in_distribution) == 1


def test_serialized_detector_is_small_and_finds_nearest_samples(tmp_path):
    embeddings, labels = sample_embeddings([50] * 4, width=5000)
    path = tmp_path / "detector.pth"
    torch.save(vars(fit_classifier(embeddings, labels, 4).ood_detector), path)
    assert path.stat().st_size < 200 * 1150
    detector = OODDetector(**torch.load(path, weights_only=True))

    embeddings = torch.from_numpy(embeddings)
    queries = 0.6 * embeddings[:20] + 0.4 * embeddings[100:120]
    indices, similarities = detector.find_nearest(queries, 2)
    assert indices.tolist() == [[index, index + 100] for index in range(20)]
    expected = torch.cosine_similarity(queries[:, None].double(), embeddings[indices].double(), 2)
    torch.testing.assert_close(similarities.double(), expected, atol=0.06, rtol=0)
    assert detector.find_nearest(queries, 999)[0].shape == (20, 200)
