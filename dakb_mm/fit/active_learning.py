"""Active learning: which samples of an unlabelled pool to label next."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .rows import Rows, StandardizedRows, compute_squared_distances, sample_indices

_RANDOM_FRACTION = 0.2
# Uncertainty sampling shortlists this many times the samples it needs, and keeps a diverse subset.
_SHORTLIST_FACTOR = 3
_MIN_COMPONENTS = 8
_MAX_COMPONENTS = 128
_MAX_FIT_SAMPLES = 10_000
_MAX_CLUSTERS = 50
# An OOD cluster of at least this size is probably a new class.
_MIN_NEW_CLASS_SIZE = 4


def project_embeddings(rows: Rows, part_widths: Sequence[int]) -> Tensor:
    """Project embeddings onto the principal components of their count sketches.

    Args:
        rows: ``(N, D)`` embeddings.
        part_widths: The widths of the concatenated parts of each row, or empty for one part.

    Returns:
        ``(N, min(D, 128))`` coordinates, by descending variance.
    """
    sketches = StandardizedRows(rows, part_widths).sketches
    subset = sketches[sample_indices(len(sketches), _MAX_FIT_SAMPLES)].double()
    components = torch.linalg.eigh(subset.mT @ subset).eigenvectors.flip(1)
    return sketches @ components[:, :_MAX_COMPONENTS].float()


def select_samples(
    points: Tensor, count: int, predictions: Sequence[Tensor] | None, seed: int
) -> tuple[list[int], list[int]]:
    """Select the samples to label next.

    With no model, it selects the samples nearest to k-means centroids. With a model, it samples a
    fifth at random, then one from each large OOD cluster, then diverse samples with low margins.

    Args:
        points: ``(N, K)`` unlabelled samples, from ``project_embeddings``.
        count: The total number to select.
        predictions: The model's predictions, as ``(N, C)`` logits and ``(N,)`` OOD flags, or None
            before the first fit.
        seed: The seed of the random samples.

    Returns:
        The indices of the actively sampled points, and those of the randomly sampled ones.
    """
    count = min(count, len(points))
    if predictions is None:
        return _select_diverse(_truncate_components(points, count), count), []
    logits, is_ood = predictions

    # The random samples come first, so that they are unbiased samples of the whole pool.
    permutation = torch.randperm(len(points), generator=torch.Generator().manual_seed(seed))
    random_count = round(_RANDOM_FRACTION * count)
    random_indices = permutation[:random_count]
    remaining = permutation[random_count:].sort().values
    active_count = count - random_count

    ood_indices = remaining[is_ood[remaining]]
    clusters = cluster_embeddings(points[ood_indices])
    new_classes = [cluster for cluster in clusters if len(cluster) >= _MIN_NEW_CLASS_SIZE]
    new_classes = new_classes[: active_count // _MIN_NEW_CLASS_SIZE]
    novel_indices = [int(ood_indices[cluster[0]]) for cluster in new_classes]
    remaining = remaining[~torch.isin(remaining, torch.tensor(novel_indices))]

    uncertain_count = active_count - len(novel_indices)
    top_two = logits[remaining].topk(2).values
    margins = top_two[:, 0] - top_two[:, 1]
    shortlist = remaining[margins.argsort(stable=True)[: _SHORTLIST_FACTOR * uncertain_count]]
    shortlist_points = _truncate_components(points[shortlist], 2 * logits.shape[1])
    uncertain_indices = shortlist[_select_diverse(shortlist_points, uncertain_count)]
    return novel_indices + uncertain_indices.tolist(), random_indices.tolist()


def cluster_embeddings(points: Tensor) -> list[list[int]]:
    """Cluster samples by k-means, into about ``sqrt(N / 2)`` clusters and at most 50.

    Args:
        points: ``(N, K)``, from ``project_embeddings``.

    Returns:
        Each cluster's indices, by ascending distance to its centroid. The largest cluster is first.
    """
    cluster_count = min(round((len(points) / 2) ** 0.5), _MAX_CLUSTERS)
    if cluster_count < 2:
        return [list(range(len(points)))] if len(points) else []
    points = _truncate_components(points, _MAX_COMPONENTS)
    centroids = _fit_centroids(points, cluster_count)
    distances, assignments = compute_squared_distances(points, centroids).min(1)
    order = distances.argsort(stable=True)
    clusters = (order[assignments[order] == index].tolist() for index in range(cluster_count))
    return sorted(filter(None, clusters), key=len, reverse=True)


def _truncate_components(points: Tensor, component_count: int) -> Tensor:
    """Drop the low-variance components, which hold more noise than class signal, and normalise."""
    return F.normalize(points[:, : max(component_count, _MIN_COMPONENTS)])


def _select_diverse(points: Tensor, count: int) -> list[int]:
    """Select a distinct nearest point for each of ``count`` k-means centroids."""
    if not 0 < count < len(points):
        return list(range(count))
    indices: list[int] = []
    for centroid in _fit_centroids(points, count):
        distances = compute_squared_distances(centroid[None], points)[0]
        distances[indices] = torch.inf
        indices.append(int(distances.argmin()))
    return indices


def _fit_centroids(points: Tensor, count: int) -> Tensor:
    from sklearn.cluster import KMeans  # Imported lazily, because it takes a second.

    subset = points[sample_indices(len(points), max(_MAX_FIT_SAMPLES, count))].numpy()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # KMeans warns if the pool has many duplicates.
        kmeans = KMeans(count, n_init=3 if count < 100 else 1, random_state=0).fit(subset)
    return torch.from_numpy(kmeans.cluster_centers_.astype(np.float32))
