"""Ridge regression, with closed-form leave-one-group-out residuals.

It minimises ``|X W + b - T|^2 + penalty |W|^2`` over W and b, for standardised rows X. The
residuals are then ``A T``, where the ``(N, N)`` residual matrix A does not depend on the targets T.
A fit without the rows g has the residuals ``A_gg^-1 (A T)_g`` on those rows. The bias is not
penalised, so centring on all rows leaks nothing into a held-out fold.
"""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from .rows import StandardizedRows, iterate_blocks, sample_indices

# Relative to the mean squared norm of a row, and above float32's rounding error.
_LANDMARK_JITTER = 1e-3


class Ridge(ABC):
    """A factorised ridge regression for one penalty, which can be solved for any targets.

    Args:
        rows: The ``(N, D)`` training rows.
        penalty: The L2 penalty.

    Attributes:
        feature_count: The values per row that ``compute_held_out_residuals`` gathers.
    """

    feature_count = 0

    def __init__(self, rows: StandardizedRows, penalty: float) -> None:
        self.rows = rows
        self.penalty = penalty

    def solve(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Solve ``(N, C)`` targets for the ``(C, D)`` weight and ``(C,)`` bias on raw rows."""
        weight = self._compute_weight(targets).contiguous().mul_(self.rows.scales)
        bias = targets.mean(0) - weight @ self.rows.mean
        return weight, bias

    @abstractmethod
    def compute_residuals(self, targets: Tensor) -> Tensor:
        """Compute the ``(N, C)`` training residuals ``A T``."""

    @abstractmethod
    def compute_held_out_residuals(self, folds: Tensor, residuals: Tensor) -> Tensor:
        """Compute each fold's residuals under a fit without it, ``A_gg^-1 residuals``.

        Args:
            folds: ``(F, S)`` row indices of F folds of equal size.
            residuals: ``(F, S, C)`` float64 training residuals of those rows.

        Returns:
            ``(F, S, C)`` held-out residuals.
        """

    @abstractmethod
    def _compute_weight(self, targets: Tensor) -> Tensor:
        """Compute the ``(C, D)`` weight on standardised rows."""


class GramRidge(Ridge):
    """The exact dual form, from ``gram``, the ``(N, N)`` result of ``compute_centered_gram``."""

    def __init__(self, rows: StandardizedRows, penalty: float, gram: Tensor) -> None:
        super().__init__(rows, penalty)
        regularized = gram.clone()
        regularized.diagonal().add_(penalty)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(regularized))
        self._residual_matrix = inverse.mul_(penalty).sub_(1 / len(gram))

    def compute_residuals(self, targets: Tensor) -> Tensor:
        return (self._residual_matrix @ targets.double()).float()

    def compute_held_out_residuals(self, folds: Tensor, residuals: Tensor) -> Tensor:
        diagonal_blocks = self._residual_matrix[folds[..., None], folds[:, None]]
        return torch.linalg.solve(diagonal_blocks, residuals)

    def _compute_weight(self, targets: Tensor) -> Tensor:
        dual_coefficients = self.compute_residuals(targets) / self.penalty
        return self.rows.combine_rows(self.rows.all_indices, dual_coefficients)


class FeatureRidge(Ridge):
    """The primal form, whose time and memory are linear in N.

    If D exceeds ``max_features``, W is restricted to the span of that many random landmark rows
    (the Nystrom method). With Z the whitened features, ``A = I - Z Z^T - 1 / N``.
    """

    def __init__(self, rows: StandardizedRows, penalty: float, max_features: int) -> None:
        super().__init__(rows, penalty)
        self._cholesky_factors: list[Tensor] = []
        self._landmarks: Tensor | None = None
        if rows.width > max_features:
            self._landmarks = sample_indices(rows.row_count, max_features)
            self._features = rows.compute_inner_products(rows.all_indices, self._landmarks)
            gram = self._features[self._landmarks].double()
            self._whiten_features(gram, _LANDMARK_JITTER * max(1.0, float(gram.diagonal().mean())))
        else:
            self._features = rows[rows.all_indices]
        self.feature_count = self._features.shape[1]
        self._features -= self._features.mean(0)
        scatter = torch.zeros(self.feature_count, self.feature_count, dtype=torch.float64)
        for block in iterate_blocks(*self._features.shape):
            features = self._features[block].double()
            scatter.addmm_(features.mT, features)
        self._whiten_features(scatter, penalty)

    def compute_residuals(self, targets: Tensor) -> Tensor:
        centered = targets - targets.mean(0)
        return centered.addmm_(self._features, self._features.mT @ targets, alpha=-1)

    def compute_held_out_residuals(self, folds: Tensor, residuals: Tensor) -> Tensor:
        # The constant column contributes the 1 / N term of A.
        features = F.pad(self._features[folds].double(), (0, 1), value=self.rows.row_count**-0.5)
        fold_size, rank = features.shape[1:]
        if fold_size <= rank:
            return torch.linalg.solve(torch.eye(fold_size) - features @ features.mT, residuals)
        # The Woodbury identity gives a smaller system, of size rank.
        capacitance = torch.eye(rank) - features.mT @ features
        return residuals + features @ torch.linalg.solve(capacitance, features.mT @ residuals)

    def _compute_weight(self, targets: Tensor) -> Tensor:
        weight = self._features.mT @ targets
        for factor in reversed(self._cholesky_factors):
            weight = torch.linalg.solve_triangular(factor, weight, upper=True)
        if self._landmarks is None:
            return weight.mT
        return self.rows.combine_rows(self._landmarks, weight)

    def _whiten_features(self, second_moment: Tensor, diagonal_shift: float) -> None:
        second_moment.diagonal().add_(diagonal_shift)
        factor = torch.linalg.cholesky(second_moment, upper=True).float()
        self._cholesky_factors.append(factor)
        for block in iterate_blocks(*self._features.shape):
            self._features[block] = torch.linalg.solve_triangular(
                factor, self._features[block], upper=True, left=False
            )


def compute_centered_gram(rows: StandardizedRows, indices: Tensor) -> Tensor:
    """Compute the float64 Gram matrix of the rows at ``indices``, centred on their own mean."""
    gram = rows.compute_inner_products(indices, indices).double()
    gram -= gram.mean(0)
    return gram.sub_(gram.mean(1, keepdim=True))
