import numpy as np
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st

from dakb_mm.ops import matrix_power

seeds = st.integers(0, 2**31)
alphas = st.floats(0.05, 1)


def make_symmetric(size, seed=0):
    matrix = np.random.default_rng(seed).normal(size=(size, size))
    return torch.from_numpy(matrix + matrix.T)


def make_matrix_with_spectrum(*values):
    basis = torch.linalg.qr(make_symmetric(len(values))).Q
    return basis * torch.tensor(values, dtype=torch.float64) @ basis.mT


def compute_weighted_gradient(matrix, weights, **kwargs):
    matrix = matrix.clone().requires_grad_()
    (matrix_power(matrix, **kwargs) * weights.to(matrix.dtype)).sum().backward()
    return matrix.grad


@given(seeds, st.integers(1, 12), alphas)
def test_matches_reference_on_indefinite_matrices(seed, size, alpha):
    matrix = make_symmetric(size, seed)
    expected = reference.compute_matrix_power(matrix.numpy(), alpha)
    np.testing.assert_allclose(matrix_power(matrix, alpha, solver="eigh"), expected, atol=1e-8)


@given(seeds, alphas, st.floats(1e-3, 1e3))
def test_power_is_odd_homogeneous_and_rotation_equivariant(seed, alpha, scale):
    matrix = make_symmetric(6, seed)
    rotation = torch.linalg.qr(make_symmetric(6, seed + 1)).Q
    result = matrix_power(-scale * rotation @ matrix @ rotation.mT, alpha)
    expected = -(scale**alpha) * rotation @ matrix_power(matrix, alpha) @ rotation.mT
    torch.testing.assert_close(result, expected)


SPECTRA = {
    "distinct": (-2, -0.5, 0.1, 1, 3),
    "repeated": (1, 1, 1, -2, -2),
    "nearly repeated": (1, 1 + 1e-7, 1 + 1e-4, -2, 3),
    "low rank": (0, 0, 0, 1, 2),
    "inside the smoothed interval": (-1e-3, 0, 2e-3, 1, 2),
}


@pytest.mark.parametrize("alpha", [0.25, 0.5, 1])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_gradient_matches_finite_differences(spectrum, alpha):
    matrix = make_matrix_with_spectrum(*SPECTRA[spectrum])
    weights = torch.randn(5, 5, dtype=torch.float64)
    expected = reference.estimate_gradient(
        lambda point: (
            reference.compute_matrix_power((point + point.T) / 2, alpha) * weights.numpy()
        ).sum(),
        matrix.numpy(),
        step=1e-5,
    )
    for dtype, tolerance in ((torch.float64, 1e-4), (torch.float32, 1e-3)):
        gradient = compute_weighted_gradient(matrix.to(dtype), weights, alpha=alpha).numpy()
        assert np.linalg.norm(gradient - expected) < tolerance * np.linalg.norm(expected)


def test_gradcheck_on_a_batch_with_the_identity():
    batch = torch.stack([make_symmetric(4), torch.eye(4, dtype=torch.float64)]).requires_grad_()
    assert torch.autograd.gradcheck(lambda matrix: matrix_power(matrix, eps=0.1), batch)


@pytest.mark.parametrize("matrix", [torch.zeros(64, 64), torch.eye(64), torch.ones(64, 64)])
def test_repeated_eigenvalues_give_finite_results(matrix):
    assert matrix_power(matrix).isfinite().all()
    assert compute_weighted_gradient(matrix, torch.randn(64, 64)).isfinite().all()


def test_overflow_affects_only_one_matrix_of_the_batch():
    batch = torch.stack([torch.full((3, 3), torch.inf), torch.eye(3)])
    result = matrix_power(batch)
    assert result[0].isnan().all()
    torch.testing.assert_close(result[1], matrix_power(torch.eye(3)))


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [({"alpha": 0}, "alpha"), ({"alpha": 1.5}, "1.5"), ({"eps": 0}, "eps"), ({"solver": "x"}, "x")],
)
def test_invalid_argument_is_named_in_the_error(kwargs, message):
    with pytest.raises(ValueError, match=message):
        matrix_power(torch.eye(2), **kwargs)
