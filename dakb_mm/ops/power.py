"""A smooth, odd power of symmetric matrices that may be indefinite."""

from torch import Tensor

from ..utils.errors import UserError, require_choice
from .precision import choose_iterate_dtype, disable_autocast, promote_to_float32
from .solvers import (
    MIN_ALPHA,
    MIN_EPS,
    compute_eigh_power,
    compute_iterative_power,
    compute_newton_schulz_root,
)

SOLVERS = ("auto", "eigh", "iterative", "newton_schulz")


def can_iterate(alpha: float, eps: float) -> bool:
    """Return whether the iterative solver supports ``alpha`` and ``eps``."""
    return alpha == 1 or (alpha >= MIN_ALPHA and eps >= MIN_EPS)


def check_power_settings(alpha: float, eps: float, solver: str) -> None:
    """Raise ``UserError`` unless the arguments are valid for ``matrix_power``."""
    if not 0 < alpha <= 1:
        raise UserError(f"alpha must be in (0, 1], not {alpha!r}")
    if not eps > 0:
        raise UserError(f"eps must be above 0, not {eps!r}")
    require_choice("solver", solver, SOLVERS)
    if solver == "iterative" and not can_iterate(alpha, eps):
        raise UserError(
            f"the iterative solver needs alpha >= {MIN_ALPHA} and eps >= {MIN_EPS}, "
            f"not {alpha} and {eps}: use solver='auto'"
        )
    if solver == "newton_schulz" and alpha not in (0.5, 1):
        raise UserError(
            f"the newton_schulz solver needs alpha=0.5 or 1, not {alpha}: use solver='auto'"
        )


def choose_solver(solver: str, device_type: str, alpha: float, eps: float) -> str:
    """Resolve ``solver='auto'`` for a device type. Return any other name unchanged."""
    if solver != "auto":
        return solver
    return "iterative" if device_type != "cpu" and can_iterate(alpha, eps) else "eigh"


def matrix_power(
    matrix: Tensor, alpha: float = 0.5, eps: float = 1e-3, solver: str = "auto"
) -> Tensor:
    """Map each eigenvalue ``l`` to ``l * (l**2 + e**2) ** ((alpha - 1) / 2)``.

    That is ``sign(l) * |l|**alpha`` away from zero, with a bounded derivative at zero.
    ``e`` is ``eps`` times the matrix's Frobenius norm, and the gradient flows through it.

    Args:
        matrix: ``(..., d, d)``. Only its symmetric part is used.
        alpha: The exponent, in (0, 1].
        eps: The width of the smoothed interval, relative to the matrix's norm.
        solver: ``'eigh'`` is exact. ``'iterative'`` computes the same function by matrix
            multiplications, for ``alpha >= 0.25`` and ``eps >= 1e-4``; under a GPU's autocast, or
            a CPU's autocast to float16, its iterates are float16. ``'auto'`` is ``'iterative'``
            on a GPU where that is supported, and otherwise ``'eigh'``. ``'newton_schulz'`` is a
            different function: iSQRT-COV's approximate root of a positive semidefinite matrix.

    Returns:
        ``(..., d, d)`` in float32, or float64 for float64 input, even under autocast.
    """
    check_power_settings(alpha, eps, solver)
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise UserError(f"matrix must have shape (..., d, d), not {tuple(matrix.shape)}")
    solver = choose_solver(solver, matrix.device.type, alpha, eps)
    dtype = choose_iterate_dtype(matrix)
    with disable_autocast(matrix):
        batch = promote_to_float32(matrix).reshape(-1, *matrix.shape[-2:])
        if alpha == 1:
            powered = (batch + batch.mT) / 2
        elif solver == "eigh":
            powered = compute_eigh_power(batch, alpha, eps)
        elif solver == "iterative":
            powered = compute_iterative_power(batch, alpha, eps, dtype)
        else:
            powered = compute_newton_schulz_root(batch)
    return powered.reshape(matrix.shape)
