"""Blockwise access to an embedding matrix that may not fit in memory, and its count sketch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.pooling import normalize_l2
from ..utils.errors import UserError

_MAX_BLOCK_VALUES = 2**25
# At this width, a squared distance between sketches has a relative error of about 4%.
_SKETCH_WIDTH = 1024


class Rows(Protocol):
    """An ``(N, D)`` embedding matrix that an index array selects from, such as an ``np.memmap``."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, indices: np.ndarray, /) -> np.ndarray | Tensor: ...


def iterate_blocks(row_count: int, width: int) -> Iterator[slice]:
    """Split ``row_count`` rows of ``width`` values into slices of a bounded number of values."""
    step = max(1, _MAX_BLOCK_VALUES // max(width, 1))
    return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))


def map_blocks(function: Callable[[Tensor], Tensor], rows: Rows) -> Tensor:
    """Apply a row-wise function to ``rows``, reading one block at a time.

    Args:
        function: Maps ``(B, D)`` to ``(B, ...)``, and treats each row independently.
        rows: ``(N, D)`` embeddings.

    Returns:
        The ``(N, ...)`` concatenated outputs.
    """
    indices = np.arange(rows.shape[0])
    blocks = iterate_blocks(*rows.shape)
    return torch.cat([function(torch.as_tensor(rows[indices[block]])) for block in blocks])


def sample_indices(row_count: int, max_count: int) -> Tensor:
    """Sample at most ``max_count`` sorted indices below ``row_count``, with a fixed seed."""
    permutation = torch.randperm(row_count, generator=torch.Generator().manual_seed(0))
    return permutation[:max_count].sort().values


def compute_sketches(embeddings: Tensor, signs: Tensor) -> Tensor:
    """Compute count sketches, which approximately preserve the angles between embeddings.

    Args:
        embeddings: ``(B, D)``.
        signs: ``(D,)`` random signs, optionally weighted.

    Returns:
        ``(B, min(D, 1024))`` unit vectors.
    """
    width = min(len(signs), _SKETCH_WIDTH)
    padded = F.pad(embeddings * signs, (0, -len(signs) % width))
    return normalize_l2(padded.unflatten(1, (-1, width)).sum(1))


def compute_squared_distances(left: Tensor, right: Tensor) -> Tensor:
    """Compute the ``(len(left), len(right))`` squared Euclidean distances.

    Centre both arguments first: a shared offset causes cancellation error.
    """
    squared_norms = left.square().sum(1, keepdim=True) + right.square().sum(1)
    return squared_norms.addmm_(left, right.mT, alpha=-2).clamp_min_(0)


class StandardizedRows:
    """A view of ``rows`` that is centred and scaled to a mean squared norm of 1.

    Args:
        rows: ``(N, D)`` embeddings.
        part_widths: The widths of the parts, if each row concatenates several embeddings. Each
            part gets an equal fraction of the squared norm, and columns after the last part get
            a scale of 0.

    Attributes:
        row_count, width: N and D.
        all_indices: ``(N,)``, from 0 to N - 1.
        mean, scales: ``(D,)``. A standardised row is ``(row - mean) * scales``.
        signs: ``(D,)``, the argument of ``compute_sketches``.
        sketches, sketch_center: The centred sketch of each row, and the mean that was subtracted.
    """

    def __init__(self, rows: Rows, part_widths: Sequence[int] = ()) -> None:
        self._rows = rows
        self.row_count, self.width = rows.shape
        self.all_indices = torch.arange(self.row_count)
        self.mean, variances = self._compute_moments()
        self.scales = _compute_part_scales(variances, list(part_widths) or [self.width])
        generator = torch.Generator().manual_seed(0)
        self.signs = torch.randint(2, (self.width,), generator=generator, dtype=torch.int8) * 2 - 1
        if part_widths:
            self.signs = self.signs * self.scales / self.scales.max()
        self.sketches = torch.cat(
            [compute_sketches(block, self.signs) for _, block in self._read_blocks()]
        )
        self.sketch_center = self.sketches.mean(0)
        self.sketches -= self.sketch_center

    def __getitem__(self, indices: Tensor) -> Tensor:
        return self._read(indices).sub_(self.mean).mul_(self.scales)

    def compute_inner_products(self, left: Tensor, right: Tensor) -> Tensor:
        """Compute the ``(len(left), len(right))`` inner products of the rows at these indices."""
        result = torch.empty(len(left), len(right))
        # The right blocks are 8 times larger, so that the left rows are read less often.
        for columns in iterate_blocks(len(right), self.width // 8):
            right_rows = self[right[columns]].numpy()
            if left is right and len(right_rows) == len(right):
                # NumPy computes only one triangle of a symmetric product.
                return torch.from_numpy(right_rows @ right_rows.T)
            for block in iterate_blocks(len(left), max(self.width, len(right_rows))):
                result[block, columns] = torch.from_numpy(self[left[block]].numpy() @ right_rows.T)
        return result

    def combine_rows(self, indices: Tensor, coefficients: Tensor) -> Tensor:
        """Compute ``(C, D)`` weighted sums of rows, from ``(len(indices), C)`` coefficients."""
        result = torch.zeros(coefficients.shape[1], self.width)
        for block in iterate_blocks(len(indices), self.width):
            result.addmm_(coefficients[block].mT, self[indices[block]])
        return result

    def _compute_moments(self) -> tuple[Tensor, Tensor]:
        """Compute the mean and the variance of each column."""
        # Subtracting the first row avoids cancellation error when all rows share a large offset.
        origin = self._read(self.all_indices[:1])[0]
        sums = torch.zeros(self.width, dtype=torch.float64)
        squared_sums = torch.zeros_like(sums)
        for start, block in self._read_blocks():
            _require_finite(block, start)
            sums += block.sub_(origin).sum(0)
            squared_sums += block.square_().sum(0)
        shift = sums / self.row_count
        variances = (squared_sums / self.row_count - shift**2).clamp_min(0)
        return (origin + shift).float(), variances

    def _read_blocks(self) -> Iterator[tuple[int, Tensor]]:
        for block in iterate_blocks(self.row_count, self.width):
            yield block.start, self._read(self.all_indices[block])

    def _read(self, indices: Tensor) -> Tensor:
        """Read a float32 copy of the unstandardised rows."""
        return torch.tensor(np.asarray(self._rows[indices.numpy()]), dtype=torch.float32)


def _compute_part_scales(variances: Tensor, part_widths: list[int]) -> Tensor:
    scales = torch.zeros(len(variances))
    used_columns = slice(sum(part_widths))
    scale_parts = scales[used_columns].split(part_widths)
    variance_parts = variances[used_columns].split(part_widths)
    for scale_part, variance_part in zip(scale_parts, variance_parts, strict=True):
        total_variance = len(part_widths) * float(variance_part.sum())
        scale_part.fill_((total_variance or 1.0) ** -0.5)
    return scales


def _require_finite(block: Tensor, start: int) -> None:
    is_invalid = ~block.sum(1).isfinite()
    if is_invalid.any():
        index = start + int(is_invalid.nonzero()[0])
        raise UserError(
            f"the embedding of training image {index} is not finite: check the backbone's "
            "weights, or extract in float32"
        )
