"""The three solvers behind ``matrix_power``. docs/solvers.md derives the iterative one.

Each maps ``(B, d, d)`` to ``(B, d, d)``, and uses only the symmetric part of its input.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .precision import disable_autocast

# The iterative solver's lower limits. Much below MIN_EPS the largest derivative,
# eps^(alpha - 1), makes the gradient overflow float16.
MIN_ALPHA = 0.25
MIN_EPS = 1e-4

# The minimum of e = eps * norm. It keeps the derivative finite at the zero matrix, and its square
# is a normal float32.
_MIN_SMOOTHING = 1e-12
_NEWTON_SCHULZ_STEPS = 5

# One step is X -> A X - B X^3. It keeps eigenvalues in [-1, 1], and multiplies small ones by A.
_A = 1.5 * 1.255
_B = 0.5 * 1.255**3
# The iteration stops when A^steps * eps reaches this value: after 12 steps for eps = 1e-3.
_TARGET_GROWTH = 1.97
_MIN_STEPS = 6
# Norms at which float16 neither overflows nor underflows. Scaling by a power of 2 is exact.
_ITERATE_NORM = 16.0
_GRADIENT_NORM = 32.0
_CUBIC_COEFFICIENT = -_B / _ITERATE_NORM**2
# The maximum factor by which later steps may amplify a float16 rounding error.
_MAX_ERROR_GAIN = 32
# Older compilers cannot trace guard_scalar.
_CAN_GUARD_SCALARS = torch.__version__ >= "2.9"


def compute_eigh_power(matrix: Tensor, alpha: float, eps: float) -> Tensor:
    """Compute the power exactly, from an eigendecomposition."""
    if matrix.device.type != "cpu" or len(matrix) < 2:
        return _EighPower.apply(matrix, alpha, eps)
    # LAPACK processes one matrix at a time anyway, and this keeps all work on it in the CPU cache.
    return torch.stack([_EighPower.apply(single, alpha, eps) for single in matrix.unbind()])


class _EighPower(torch.autograd.Function):
    """Backward by divided differences (Daleckii-Krein), which is finite at repeated eigenvalues."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, alpha: float, eps: float) -> Tensor:
        values, vectors = _compute_eigh((matrix + matrix.mT).mul_(0.5))
        smoothing = (eps * values.norm(dim=-1, keepdim=True)).clamp_min(_MIN_SMOOTHING)
        ctx.save_for_backward(values, vectors, smoothing)
        ctx.alpha = alpha
        ctx.eps = eps
        powered = values * torch.hypot(values, smoothing) ** (alpha - 1)
        return (vectors * powered.unsqueeze(-2)) @ vectors.mT

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        values, vectors, smoothing = ctx.saved_tensors
        radius = torch.hypot(values, smoothing)
        gain = radius ** (ctx.alpha - 1)
        cosine = values / radius
        slope = gain * (1 + (ctx.alpha - 1) * cosine.square())
        slope_in_smoothing = gain * (ctx.alpha - 1) * cosine * (smoothing / radius)
        smoothing_slope = ctx.eps**2 * values / smoothing * (smoothing > _MIN_SMOOTHING)
        with disable_autocast(grad):
            rotated = vectors.mT @ (grad + grad.mT).mul_(0.5) @ vectors
            diagonal = rotated.diagonal(0, -2, -1)
            grad_smoothing = (diagonal * slope_in_smoothing).sum(-1, keepdim=True)
            rotated *= _compute_divided_differences(values, values * gain, slope, radius)
            diagonal += grad_smoothing * smoothing_slope
            return vectors @ rotated @ vectors.mT, None, None


def _compute_eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Run ``eigh``, but return NaN eigenvalues on overflow so that a loss scaler skips the step."""
    has_overflowed = ~matrix.square().sum((-2, -1)).isfinite().unsqueeze(-1)
    finite = matrix.nan_to_num_(0.0, 0.0, 0.0)
    try:
        values, vectors = torch.linalg.eigh(finite)
    except torch.linalg.LinAlgError:
        # Single-precision LAPACK can fail to converge on hundreds of repeated eigenvalues.
        values, vectors = torch.linalg.eigh(finite.double())
    return values.to(matrix.dtype).masked_fill(has_overflowed, torch.nan), vectors.to(matrix.dtype)


def _compute_divided_differences(
    values: Tensor, powered: Tensor, slope: Tensor, radius: Tensor
) -> Tensor:
    """Return ``(f(a) - f(b)) / (a - b)`` for all pairs, or the mean slope where that cancels."""
    gap = values.unsqueeze(-1) - values.unsqueeze(-2)
    quotient = (powered.unsqueeze(-1) - powered.unsqueeze(-2)).div_(gap)
    # The cube root balances the quotient's rounding error against the mean slope's curvature error.
    is_close = gap.abs_() < torch.finfo(values.dtype).eps ** (1 / 3) * radius.unsqueeze(-1)
    return torch.where(is_close, slope.unsqueeze(-1) / 2 + slope.unsqueeze(-2) / 2, quotient)


def compute_iterative_power(matrix: Tensor, alpha: float, eps: float, dtype: torch.dtype) -> Tensor:
    """Compute the power as a weighted sum of the iterates of a matrix sign iteration.

    The iterates have ``dtype``, and their sum has the dtype of ``matrix``.
    """
    # With dynamic=True the compiler makes floats symbolic, and the fit needs concrete values.
    if _CAN_GUARD_SCALARS:
        alpha = guard_scalar(alpha)
        eps = guard_scalar(eps)
    plan = _IterationPlan(*_get_constant_plan(alpha, eps))
    if torch.is_grad_enabled() and matrix.requires_grad:
        return _IterativePower.apply(matrix, alpha, eps, plan, dtype)
    return _sum_iterates(matrix, alpha, eps, plan, dtype, None)[0]


class _IterationPlan(NamedTuple):
    """The weight of each iterate, and the number of initial steps that must not use float16."""

    weights: tuple[float, ...]
    full_precision_steps: int


@functools.cache
def _fit_plan(alpha: float, eps: float) -> _IterationPlan:
    """Fit the weights by least squares on scalars, for the relative error of value and slope."""
    step_count = max(math.ceil(math.log(_TARGET_GROWTH / eps, _A)), _MIN_STEPS)
    linear_limit = min(eps, 0.1)
    points = np.r_[np.linspace(0, linear_limit, 61)[1:], np.geomspace(linear_limit, 1, 600)]
    radius = np.hypot(points, eps)
    gain = radius ** (alpha - 1)
    value = points * gain
    slope = gain * (1 + (alpha - 1) * (points / radius) ** 2)
    iterate = points
    derivative = np.ones_like(points)
    columns = []
    for _ in range(step_count + 1):
        columns.append(np.r_[iterate / value, 0.3 * derivative / slope])
        derivative = (_A - 3 * _B * iterate**2) * derivative
        iterate = _A * iterate - _B * iterate**3
    target = np.repeat([1, 0.3], len(points))
    weights = np.linalg.lstsq(np.stack(columns, 1), target, rcond=None)[0]
    full_precision_steps = math.ceil(math.log(eps ** (alpha - 1) / _MAX_ERROR_GAIN, _A))
    return _IterationPlan(tuple(weights.tolist()), max(full_precision_steps, 0))


@torch.compiler.assume_constant_result
def _get_constant_plan(alpha: float, eps: float) -> tuple[tuple[float, ...], int]:
    """Return the plan as a plain tuple. The compiler calls this instead of tracing the fit."""
    plan = _fit_plan(alpha, eps)
    return plan.weights, plan.full_precision_steps


def _sum_iterates(
    matrix: Tensor,
    alpha: float,
    eps: float,
    plan: _IterationPlan,
    dtype: torch.dtype,
    saved_iterates: list[Tensor] | None,
) -> tuple[Tensor, Tensor]:
    """Return the power and the matrix's norm. Append each step's input to ``saved_iterates``."""
    iterate = matrix + matrix.mT
    norm = (_compute_frobenius_norm(iterate) / 2).clamp_min(_MIN_SMOOTHING / eps)
    iterate = iterate * (_ITERATE_NORM / 2 / norm)
    total = plan.weights[0] * iterate
    for step, weight in enumerate(plan.weights[1:]):
        if step == plan.full_precision_steps:
            iterate = iterate.to(dtype)
        if saved_iterates is not None:
            saved_iterates.append(iterate.to(dtype))
        iterate = torch.baddbmm(
            iterate, torch.bmm(iterate, iterate.mT), iterate, beta=_A, alpha=_CUBIC_COEFFICIENT
        )
        total.add_(iterate, alpha=weight)
    return (total + total.mT).mul_(norm**alpha / (2 * _ITERATE_NORM)), norm


class _IterativePower(torch.autograd.Function):
    """Backward from the saved iterates, with four matrix multiplications per step."""

    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, alpha: float, eps: float, plan: _IterationPlan, dtype: torch.dtype
    ) -> Tensor:
        iterates: list[Tensor] = []
        power, norm = _sum_iterates(matrix, alpha, eps, plan, dtype, iterates)
        ctx.save_for_backward(power, norm, *iterates)
        ctx.alpha = alpha
        ctx.eps = eps
        ctx.weights = plan.weights
        return power

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        power, norm, *iterates = ctx.saved_tensors
        with disable_autocast(grad):
            grad, max_entry, norm_scale = _rescale_gradient(grad)
            radial_slope = ctx.alpha * _compute_inner_product(grad, power) / norm**ctx.alpha
            first_iterate = iterates[0]
            grad = grad.to(first_iterate.dtype)
            grad = _backward_through_steps(grad, iterates, ctx.weights).to(power.dtype)
            # The power is homogeneous, which determines its derivative along the matrix itself.
            # That gives the gradient through the norm, unless the norm was clamped.
            correction = radial_slope - _compute_inner_product(grad, first_iterate) / _ITERATE_NORM
            correction = correction * (norm > _MIN_SMOOTHING / ctx.eps)
            grad.addcmul_(first_iterate, correction / _ITERATE_NORM)
            grad = (grad + grad.mT).mul_(norm_scale * norm ** (ctx.alpha - 1) / 2).mul_(max_entry)
        return grad, None, None, None, None


def _rescale_gradient(grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the symmetric part at ``_GRADIENT_NORM``, and the two factors that undo the scaling.

    Dividing by the largest entry first keeps the squares in range. An infinity becomes NaN.
    """
    tiny = torch.finfo(grad.dtype).tiny
    max_entry = grad.abs().amax((-2, -1), keepdim=True).clamp_min(tiny)
    grad = grad / max_entry
    grad = grad + grad.mT
    norm_scale = (_compute_frobenius_norm(grad) / _GRADIENT_NORM).clamp_min(tiny**0.5)
    return grad.div_(norm_scale), max_entry, norm_scale / 2


def _backward_through_steps(
    upstream: Tensor, iterates: list[Tensor], weights: tuple[float, ...]
) -> Tensor:
    """Apply ``G -> c upstream + A G - B (G X X + X G X + X X G)`` for each step, last first."""
    grad = weights[-1] * upstream
    for iterate, weight in zip(iterates[::-1], weights[-2::-1], strict=True):
        right = torch.bmm(grad, iterate)
        grad.baddbmm_(
            iterate, torch.baddbmm(right, iterate, grad), beta=_A, alpha=_CUBIC_COEFFICIENT
        )
        grad.baddbmm_(right, iterate, alpha=_CUBIC_COEFFICIENT).add_(upstream, alpha=weight)
    return grad


def _compute_frobenius_norm(matrix: Tensor) -> Tensor:
    return _compute_inner_product(matrix, matrix).sqrt()


def _compute_inner_product(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((-2, -1), keepdim=True)


def compute_newton_schulz_root(matrix: Tensor) -> Tensor:
    """Approximate the square root of a positive semidefinite matrix (iSQRT-COV, Li et al. 2018).

    It divides by the trace and runs five coupled steps, in 12 matrix multiplications. That is far
    from convergence, and can diverge on a negative eigenvalue.
    """
    trace = matrix.diagonal(0, -2, -1).sum(-1).clamp_min(_MIN_SMOOTHING)[:, None, None]
    scaled = (matrix + matrix.mT) / (2 * trace)
    shift = 1.5 * torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    inverse_root = torch.add(shift, scaled, alpha=-0.5)
    root = scaled @ inverse_root
    for step in range(2, _NEWTON_SCHULZ_STEPS + 1):
        factor = torch.baddbmm(shift, inverse_root, root, alpha=-0.5)
        root = root @ factor
        if step < _NEWTON_SCHULZ_STEPS:
            inverse_root = factor @ inverse_root
    return root * trace.sqrt()
