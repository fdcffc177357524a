"""Approximate matching of images by their perceptual hashes, in near-linear time.

A match is only a candidate. ``duplicates`` verifies candidates on their pixels.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet
from scipy.ndimage import map_coordinates
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .decoding import ORIENTATIONS, apply_orientation
from .identity import GRID_SIDE, HASH_INPUT_SIDE, ImageIdentity, parse_perceptual_hash
from .table import ImageRecord, inspect_images

# A larger cluster of similar images comes from a fixed camera, and not from one original.
MAX_VERSIONS = 8

_PLANE_SIDES = (GRID_SIDE, GRID_SIDE // 2, GRID_SIDE // 2)
_PLANE_ENDS = np.cumsum(np.square(_PLANE_SIDES))

# Tolerances for a duplicate's cells, in levels of 255. docs/images.md has the measured errors.
_ROUNDING_ERROR = 2.25
# The error of JPEG at quality 50.
_COMPRESSION_ERROR = np.repeat(np.array([13, 26, 26], "f4"), np.square(_PLANE_SIDES))
_MAX_RMS_FRACTION = 0.45
_MIN_CELL_WIDTH = 1.3  # In pixels. Below it, the tolerance would let a thumbnail match anything.

# The search compares hashes within the leaves of random projection trees. An image and its
# duplicate are seldom in different leaves, and hardly ever in every tree.
_TREE_COUNT = 6
_LEAF_SIZE = 512
_NEIGHBOR_COUNT = 2

# Augmented versions are compared on concentric rings, so that a rotation is a cyclic shift.
_RING_RADII = np.linspace(1.5, 6, 5)[:, None]
_ANGLE_COUNT = 72
_ROTATION_STEPS = range(-7, 8)  # One step is 5 degrees.
# Most versions of one real image correlate above this, and hardly any other same-class pairs do.
_MIN_CORRELATION = 0.92
# A larger class is compared in chunks of this size, which keeps the time linear.
_CHUNK_SIZE = 512


class HashMatrix:
    """Perceptual hashes, parsed into a matrix. A hash of an unknown format gets no row.

    Attributes:
        cells: ``(rows, 294)``, the uint8 cells of each hash.
        indices: ``(rows,)``, the index of each row in ``hashes``.
    """

    def __init__(self, hashes: Sequence[str]) -> None:
        parsed = enumerate(map(parse_perceptual_hash, hashes))
        valid = {index: fields for index, fields in parsed if fields}
        content = b"".join(cells for _, cells in valid.values())
        self.indices = np.array(list(valid), int)
        self.cells = np.frombuffer(content, np.uint8).reshape(-1, _PLANE_ENDS[-1])
        self._sizes = np.array([sorted(size) for size, _ in valid.values()], "f4").reshape(-1, 2)
        self._permutations = np.stack(list(map(_compute_cell_permutation, ORIENTATIONS)))

    def compute_invariant_features(self) -> np.ndarray:
        """Return ``(rows, 294)`` features that do not depend on the orientation.

        The cells that a rotation or mirroring would exchange are sorted.
        """
        orbits = self._permutations.min(0)
        return np.hstack([np.sort(self.cells[:, orbits == orbit]) for orbit in np.unique(orbits)])

    def match_pairs(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Test whether reorienting, resizing and compression explain each pair's difference.

        Args:
            first: ``(pairs,)`` row indices.
            second: ``(pairs,)`` row indices.

        Returns:
            ``(pairs,)`` booleans.
        """
        cells = self.cells[first].astype(np.float32)
        reoriented = self.cells[second][:, self._permutations].astype(np.float32)
        best_orientation = np.einsum("ptc,pc->pt", reoriented, cells).argmax(1)
        other_cells = reoriented[np.arange(len(reoriented)), best_orientation]
        difference = np.abs(cells - other_cells)
        edges = _compute_edge_strength((cells + other_cells) / 2)
        detail = _compute_rms(edges)
        is_resized = (self._sizes[first] != self._sizes[second]).any(1, keepdims=True)
        # Resizing shifts an edge by up to a pixel, and aliases fine texture anywhere.
        edge_error = np.where(is_resized, edges + 2 * detail[:, None], edges / 4)
        pixel_error = _COMPRESSION_ERROR + edge_error
        # Such errors average out over a cell of the smaller image, or of its reduced decoding.
        smaller_size = np.minimum(self._sizes[first], self._sizes[second])
        cell_width = np.sqrt(smaller_size.prod(1, keepdims=True)) / GRID_SIDE
        reduced_width = np.minimum(cell_width, HASH_INPUT_SIDE / GRID_SIDE)
        cell_width = np.where(is_resized, reduced_width, cell_width)
        tolerance = _ROUNDING_ERROR + pixel_error / np.maximum(cell_width, _MIN_CELL_WIDTH)
        relative_error = difference / tolerance
        return (
            (relative_error.max(1) <= 1)
            & (_compute_rms(relative_error) <= _MAX_RMS_FRACTION)
            # Two low-contrast or nearly blank images differ little, even if they are unrelated.
            & (_compute_rms(difference) <= _MAX_RMS_FRACTION * detail)
        )


def group_similar_images(identities: Sequence[ImageIdentity]) -> list[int]:
    """Group the images that may be duplicates, in any orientation.

    The groups are not verified: all images from a fixed camera can be in one group.

    Returns:
        For each image, the index of the first image of its group.
    """
    if not identities:
        return []
    indices = np.arange(len(identities))
    first_with_digest = _find_first_occurrences(identity.digest for identity in identities)
    groups = _merge_groups(indices, indices, first_with_digest)
    hash_pairs = [(image.perceptual_hash, image.srgb_perceptual_hash) for image in identities]
    matrix = HashMatrix([text for pair in hash_pairs for text in pair])
    image_indices = matrix.indices // 2
    features = matrix.compute_invariant_features()
    first_with_cells = _find_first_occurrences(row.tobytes() for row in matrix.cells)
    groups = _merge_groups(groups, image_indices, image_indices[first_with_cells])
    distinct_rows = np.unique(first_with_cells)
    rng = np.random.default_rng(0)
    for _ in range(_TREE_COUNT if len(distinct_rows) > 1 else 0):
        row_groups = groups[image_indices]
        matches = []
        for leaf in _split_into_leaves(features, distinct_rows, rng):
            pairs = _find_cross_group_neighbors(features, row_groups, leaf)
            matches.append(pairs[:, matrix.match_pairs(*pairs)])
        groups = _merge_groups(groups, *image_indices[np.hstack(matches)])
    return _find_first_occurrences(groups.tolist()).tolist()


def merge_augmented_groups(records: Sequence[ImageRecord], groups: Sequence[int]) -> list[int]:
    """Merge the groups that hold rotated, mirrored or brightened versions of one image.

    Augmented data sets contain such versions. The matches are not verified, so they exclude no
    image: they only keep the versions in one cross-validation fold.

    Args:
        records: The images. Only images with the same label are matched.
        groups: A group ID for each record.

    Returns:
        The merged group ID for each record.
    """
    matrix = HashMatrix([identity.perceptual_hash for identity in inspect_images(records)])
    merged = DisjointSet(groups)
    labels = np.array([str(records[index].label) for index in matrix.indices])
    sample = np.random.default_rng(0).permutation(len(labels))[:_CHUNK_SIZE]
    sample_rings = _sample_rings(matrix.cells[sample])
    for members in map(np.array, group_indices(labels)):
        other_class_rings = sample_rings[labels[sample] != labels[members[0]]]
        for chunk in np.split(members, range(_CHUNK_SIZE, len(members), _CHUNK_SIZE)):
            rings = _sample_rings(matrix.cells[chunk])
            _, components = connected_components(_match_rings(rings, rings), directed=False)
            for cluster in group_indices(components):
                if not 1 < len(cluster) <= MAX_VERSIONS:
                    continue
                # A match with another class indicates the background of a fixed camera.
                if not _match_rings(rings[cluster[:1]], other_class_rings).any():
                    first, *others = matrix.indices[chunk[cluster]]
                    for other in others:
                        merged.merge(groups[first], groups[other])
    return [merged[group] for group in groups]


def group_indices(keys: Iterable[Hashable]) -> list[list[int]]:
    """Return the indices of each distinct key, in order of first occurrence."""
    indices = defaultdict(list)
    for index, key in enumerate(keys):
        indices[key].append(index)
    return list(indices.values())


def _find_first_occurrences(keys: Iterable[Hashable]) -> np.ndarray:
    first_index: dict[Hashable, int] = {}
    return np.array([first_index.setdefault(key, index) for index, key in enumerate(keys)], int)


def _merge_groups(groups: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the group IDs after merging the groups of images ``first[i]`` and ``second[i]``."""
    graph = coo_array((np.ones(len(first)), (groups[first], groups[second])), groups.shape * 2)
    return connected_components(graph, directed=False)[1][groups]


def _split_into_leaves(
    features: np.ndarray, rows: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """Bisect ``rows`` recursively, each time along the difference of two random rows."""
    if len(rows) <= _LEAF_SIZE:
        return [rows]
    direction = np.subtract(*features[rng.choice(rows, 2, replace=False)], dtype=np.int32)
    order = np.argsort(np.einsum("ij,j", features[rows], direction), kind="stable")
    halves = np.array_split(rows[order], 2)
    return [leaf for half in halves for leaf in _split_into_leaves(features, half, rng)]


def _find_cross_group_neighbors(
    features: np.ndarray, groups: np.ndarray, leaf: np.ndarray
) -> np.ndarray:
    """Return ``(2, pairs)``: each row of ``leaf`` with its nearest rows from other groups."""
    points = features[leaf] - np.float32(128)  # Centering makes the sums exact in float32.
    distances = np.square(points).sum(1) - 2 * (points @ points.T)
    distances[groups[leaf, None] == groups[leaf]] = np.inf
    queries = np.arange(len(leaf))
    pairs = []
    for _ in range(_NEIGHBOR_COUNT):
        nearest = distances.argmin(1)
        has_neighbor = np.isfinite(distances[queries, nearest])
        pairs.append(leaf[np.stack([queries, nearest])[:, has_neighbor]])
        distances[queries, nearest] = np.inf
    return np.unique(np.sort(np.hstack(pairs), axis=0), axis=1)


def _split_planes(cells: np.ndarray) -> list[np.ndarray]:
    planes = np.split(cells, _PLANE_ENDS[:-1], axis=1)
    return [plane.reshape(-1, side, side) for plane, side in zip(planes, _PLANE_SIDES, strict=True)]


def _compute_cell_permutation(orientation: int) -> np.ndarray:
    """Return, for each cell after applying ``orientation``, its index in the stored hash."""
    planes = _split_planes(np.arange(_PLANE_ENDS[-1], dtype=np.int32)[None])
    reoriented = (apply_orientation(Image.fromarray(plane[0]), orientation) for plane in planes)
    return np.concatenate([np.asarray(plane).ravel() for plane in reoriented])


def _compute_edge_strength(cells: np.ndarray) -> np.ndarray:
    """Return each cell's largest absolute difference from its four neighbors."""
    edges = []
    for plane in _split_planes(cells):
        down = np.abs(np.diff(plane, axis=1, prepend=plane[:, :1], append=plane[:, -1:]))
        across = np.abs(np.diff(plane, axis=2, prepend=plane[..., :1], append=plane[..., -1:]))
        differences = [down[:, 1:], down[:, :-1], across[..., 1:], across[..., :-1]]
        edges.append(np.max(differences, axis=0).reshape(-1, plane.shape[1] ** 2))
    return np.hstack(edges)


def _compute_rms(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(rows).mean(1))


def _match_rings(rings: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return ``(len(rings), len(others))``: whether any rotation or mirroring correlates."""
    sides = (rings, rings[..., ::-1])
    rotated = [np.roll(side, step, 2) for side in sides for step in _ROTATION_STEPS]
    return np.tensordot(rotated, others, ((2, 3), (1, 2))).max(0) > _MIN_CORRELATION


def _sample_rings(cells: np.ndarray) -> np.ndarray:
    """Return the luma on rings, ``(N, radii, angles)``, with unit norm.

    A rotation only shifts the rings, and its padding does not reach them.
    """
    luma = cells[:, : GRID_SIDE**2].astype(np.float32)
    rings = np.tensordot(luma, _compute_ring_weights(), 1)
    # A blank image has only rounding noise, which normalization must not amplify.
    return rings / np.sqrt(np.square(rings).sum((1, 2), keepdims=True)).clip(100)


@functools.cache
def _compute_ring_weights() -> np.ndarray:
    """Return ``(cells, radii, angles)``: the linear map from luma cells to filtered rings."""
    unit_circle = np.exp(2j * np.pi * np.arange(_ANGLE_COUNT) / _ANGLE_COUNT)
    points = (GRID_SIDE - 1) * (0.5 + 0.5j) + _RING_RADII * unit_circle
    impulses = np.eye(GRID_SIDE**2).reshape(-1, GRID_SIDE, GRID_SIDE)
    coordinates = [points.real, points.imag]
    responses = [map_coordinates(impulse, coordinates, mode="nearest") for impulse in impulses]
    spectrum = np.fft.rfft(responses)
    # Attenuate the lowest frequencies, such as sky over ground, which many images have in common.
    spectrum *= np.sqrt(_RING_RADII) * np.arange(spectrum.shape[-1]).clip(max=4)
    return np.fft.irfft(spectrum).astype(np.float32)
