"""Detects correlated samples from their embeddings, and builds folds that hold them out together.

No distance threshold separates a second image of one scene from an independent image that is
similar. So only near-duplicates are merged into groups. In addition, each group is held out with
its same-class neighbours at several radii, and the spread of the results widens the intervals.

A radius is a squared distance, in units of the median squared distance from a sample to the nearest
sample of another class.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import squareform
from torch import Tensor

from .rows import compute_squared_distances, iterate_blocks, sample_indices

# The neighbour radii of the point estimate, and of the lower end of its interval.
ESTIMATE_RADIUS = 0.8
CONSERVATIVE_RADIUS = 0.9

_GROUP_RADIUS = 0.55
# If the classes are far apart, a group must also be this much tighter than its class.
_MAX_WITHIN_CLASS_FRACTION = 0.5
# Within this radius, samples form a group even if it is their whole class.
_MIN_GROUP_RADIUS = 0.2
_MAX_DISTANCE_SAMPLES = 2000
# A larger class is searched in overlapping windows, so that the time is linear in its size.
_WINDOW_SIZE = 4000
_MAX_NEIGHBORS = 24
# An edited duplicate is nearer than the fifth neighbour by this fraction of the sketch variance.
_DUPLICATE_REFERENCE_RANK = 5
_MIN_DUPLICATE_GAP = 0.45
# Some samples of each class must remain in the training set.
_MAX_HELD_OUT_FRACTION = 0.75


class Correlations(NamedTuple):
    """The groups of correlated samples, and each sample's same-class neighbours.

    Attributes:
        groups: ``(N,)`` ids from 0: the known groups, merged where they are near-duplicates.
        neighbors: ``(N, 24)`` indices of the nearest samples of the same class.
        distances: ``(N, 24)`` radii of those neighbours, infinite where there is none.
    """

    groups: Tensor
    neighbors: Tensor
    distances: Tensor


class Fold(NamedTuple):
    """The sample indices that one cross-validation fit excludes.

    Attributes:
        scored: The group that the fit predicts.
        neighbors: Same-class neighbours, which are excluded too but predicted in their own folds.
    """

    scored: list[int]
    neighbors: list[int]


def find_correlations(sketches: Tensor, labels: Tensor, known_groups: Tensor) -> Correlations:
    """Find the groups of correlated samples, and the same-class neighbours.

    Args:
        sketches: ``(N, W)`` centred count sketches.
        labels: ``(N,)`` class indices, with no empty class.
        known_groups: ``(N,)`` ids from 0, equal for samples that are known to be correlated.

    Returns:
        The merged groups and the neighbours.
    """
    unit = _estimate_between_class_distance(sketches, labels, known_groups)
    within_class = _compute_within_class_distance(sketches, labels)
    threshold = min(_GROUP_RADIUS * unit, _MAX_WITHIN_CLASS_FRACTION * within_class)
    threshold = max(threshold, _MIN_GROUP_RADIUS * unit)
    groups = _merge_groups(sketches, labels, known_groups, threshold)
    neighbors, distances = _find_neighbors(sketches, labels, unit or 1)
    # An edited duplicate may be no nearer than another class is, but it is far nearer than the
    # other neighbours. Shrinking its radius holds it out with its original.
    gaps = (distances[:, _DUPLICATE_REFERENCE_RANK - 1, None] - distances).nan_to_num(0, 0, 0)
    min_gap = _MIN_DUPLICATE_GAP * float(sketches.square().sum(1).mean())
    distances[gaps * unit > min_gap] *= _GROUP_RADIUS
    return Correlations(groups, neighbors, distances)


def build_folds(
    correlations: Correlations, fold_ids: Tensor, labels: Tensor, radius: float
) -> list[Fold]:
    """Build one fold for each distinct id, with its same-class neighbours within ``radius``.

    Args:
        correlations: From ``find_correlations``.
        fold_ids: ``(N,)`` ids from 0, equal for samples that are scored together.
        labels: ``(N,)`` class indices.
        radius: 0 gives folds with no neighbours.

    Returns:
        The folds, in the order of their ids.
    """
    members: list[list[int]] = [[] for _ in range(int(fold_ids.max()) + 1)]
    for index, fold_id in enumerate(fold_ids.tolist()):
        members[fold_id].append(index)
    distances = correlations.distances.numpy()
    neighbors = correlations.neighbors.numpy()
    class_sizes = labels.bincount()[labels].numpy()
    folds = []
    for scored in filter(None, members):
        is_near = distances[scored] < radius
        order = distances[scored][is_near].argsort(kind="stable")
        candidates = neighbors[scored][is_near][order]
        distinct = list(dict.fromkeys(candidates[~np.isin(candidates, scored)].tolist()))
        max_fold_size = int(_MAX_HELD_OUT_FRACTION * class_sizes[scored].min())
        neighbor_count = max(min(max_fold_size - len(scored), _MAX_NEIGHBORS), 0)
        folds.append(Fold(scored, distinct[:neighbor_count]))
    return folds


def _estimate_between_class_distance(sketches: Tensor, labels: Tensor, groups: Tensor) -> float:
    """Estimate the median squared distance to the nearest sample of another class and group."""
    queries = sample_indices(len(labels), _MAX_DISTANCE_SAMPLES)
    minima = []
    for block in iterate_blocks(len(queries), len(labels)):
        indices = queries[block]
        is_related = (groups[indices, None] == groups) | (labels[indices, None] == labels)
        distances = compute_squared_distances(sketches[indices], sketches)
        minima.append(distances.masked_fill_(is_related, torch.inf).amin(1))
    nearest = torch.cat(minima)
    finite = nearest[nearest.isfinite()]
    return float(finite.median()) if len(finite) else 0.0


def _compute_within_class_distance(sketches: Tensor, labels: Tensor) -> float:
    """Compute the mean squared distance between two samples of one class."""
    class_sizes = labels.bincount()
    _, variances = _compute_group_moments(sketches, labels)
    sum_of_squares = float((variances * class_sizes).sum())
    return 2 * sum_of_squares / max(len(labels) - len(class_sizes), 1)


def _compute_group_moments(points: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Compute each group's centroid and total variance."""
    sizes = groups.bincount()
    centroids = torch.zeros(len(sizes), points.shape[1]).index_add_(0, groups, points)
    centroids /= sizes[:, None]
    squared_deviations = centroids[groups].sub_(points).square_().sum(1)
    return centroids, groups.bincount(squared_deviations) / sizes


def _merge_groups(sketches: Tensor, labels: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """Merge groups of one class while their mean squared distance is within ``threshold``.

    This is average linkage: single linkage would chain a large class into one group. For the same
    reason, a group that spans several classes is never merged.
    """
    centroids, variances = _compute_group_moments(sketches, groups)
    group_ids, group_labels = torch.stack([groups, labels]).unique(dim=1)
    is_single_class = group_ids.bincount()[group_ids] == 1
    edges = [torch.arange(len(centroids)).expand(2, -1)]
    for label in labels.unique():
        candidates = group_ids[is_single_class & (group_labels == label)]
        for window in _split_into_windows(candidates, centroids):
            edges.append(
                window[_find_cluster_edges(centroids[window], variances[window], threshold)]
            )
    sources, targets = torch.cat(edges, dim=1).numpy()
    graph = coo_array((np.ones(len(sources)), (sources, targets)))
    _, components = connected_components(graph, directed=False)
    return torch.from_numpy(components).long()[groups]


def _find_cluster_edges(centroids: Tensor, variances: Tensor, threshold: float) -> Tensor:
    """Cluster G groups, and return ``(2, G)`` edges from each to the first of its cluster."""
    distances = compute_squared_distances(centroids, centroids) + variances + variances[:, None]
    dendrogram = linkage(squareform(distances.numpy(), checks=False), "average")
    clusters = fcluster(dendrogram, threshold, "distance")
    _, first_indices, cluster_ids = np.unique(clusters, return_index=True, return_inverse=True)
    return torch.from_numpy(np.stack([np.arange(len(clusters)), first_indices[cluster_ids]]))


def _find_neighbors(sketches: Tensor, labels: Tensor, unit: float) -> tuple[Tensor, Tensor]:
    """Find the nearest same-class samples, and their squared distances divided by ``unit``."""
    neighbors = torch.zeros(len(labels), _MAX_NEIGHBORS, dtype=torch.long)
    distances = torch.full(neighbors.shape, torch.inf)
    for label in labels.unique():
        for window in _split_into_windows((labels == label).nonzero().flatten(), sketches):
            pairwise = compute_squared_distances(sketches[window], sketches[window])
            pairwise.fill_diagonal_(torch.inf)
            count = min(_MAX_NEIGHBORS, len(window) - 1)
            nearest = pairwise.topk(count, largest=False)
            radii = nearest.values / unit
            # A sample in two windows keeps the result that has its nearest neighbour.
            is_nearer = radii[:, 0] <= distances[window, 0]
            neighbors[window[is_nearer], :count] = window[nearest.indices[is_nearer]]
            distances[window[is_nearer], :count] = radii[is_nearer]
    return neighbors, distances


def _split_into_windows(indices: Tensor, points: Tensor) -> list[Tensor]:
    """Split ``indices`` into half-overlapping windows along their points' first principal axis."""
    if len(indices) <= _WINDOW_SIZE:
        return [indices] if len(indices) > 1 else []
    centered = points[indices]
    centered -= centered.mean(0)
    principal_axis = torch.linalg.eigh(centered.mT @ centered).eigenvectors[:, -1]
    ordered = indices[(centered @ principal_axis).argsort(stable=True)]
    step = _WINDOW_SIZE // 2
    return [ordered[start : start + _WINDOW_SIZE] for start in range(0, len(ordered) - step, step)]
