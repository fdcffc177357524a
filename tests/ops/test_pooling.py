import numpy as np
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st

from dakb_mm.ops import extract_upper_triangle, kernel_bilinear_pool

pooling_kwargs = st.fixed_dictionaries(
    {
        "kernel": st.sampled_from(["sigmoid", "linear", "polynomial", "rbf"]),
        "degree": st.integers(1, 3),
        "theta": st.floats(0.5, 2),
        "gamma": st.floats(-0.4, 0),
        "alpha": st.floats(0.2, 1),
        "normalize": st.sampled_from(["channel", "global"]),
    }
)
shapes = st.tuples(st.integers(1, 3), st.integers(2, 9), st.integers(1, 4), st.integers(1, 4))


@given(shapes, pooling_kwargs, st.integers(0, 2**31))
def test_output_matches_reference(shape, kwargs, seed):
    maps = np.random.default_rng(seed).normal(size=shape)
    expected = [reference.compute_descriptor(features, **kwargs) for features in maps]
    result = kernel_bilinear_pool(torch.from_numpy(maps), **kwargs)
    np.testing.assert_allclose(result, expected, atol=1e-8)


@pytest.mark.parametrize("normalize", ["channel", "global"])
def test_gradient_matches_finite_differences(normalize):
    maps = torch.rand(1, 5, 2, 2, dtype=torch.float64, requires_grad=True)
    weights = torch.randn(15, dtype=torch.float64)
    (kernel_bilinear_pool(maps, normalize=normalize) @ weights).backward()
    expected = reference.estimate_gradient(
        lambda point: reference.compute_descriptor(point, normalize=normalize) @ weights.numpy(),
        maps[0].detach().numpy(),
    )
    np.testing.assert_allclose(maps.grad[0], expected, atol=1e-5)
    assert torch.autograd.gradcheck(lambda x: kernel_bilinear_pool(x, normalize=normalize), maps)


def test_descriptor_order_is_pinned():
    """Stored classifiers depend on it."""
    assert extract_upper_triangle(torch.arange(9).view(3, 3)).tolist() == [0, 1, 2, 4, 5, 8]


@given(st.permutations(range(6)))
def test_descriptor_is_invariant_to_position_order_and_channel_scale(order):
    maps = torch.rand(2, 4, 1, 6, dtype=torch.float64)
    scales = torch.tensor([0.01, 1, 7, 300]).view(4, 1, 1)
    result = kernel_bilinear_pool(scales * maps[..., order])
    torch.testing.assert_close(result, kernel_bilinear_pool(maps))


def test_zero_channel_gets_zero_gradient():
    maps = torch.rand(1, 6, 3, 3)
    maps[:, 2] = 0
    maps.requires_grad_()
    result = kernel_bilinear_pool(maps)
    (result * torch.randn(21)).sum().backward()
    expected = reference.compute_descriptor(maps[0].detach().double().numpy())
    np.testing.assert_allclose(result[0].detach(), expected, atol=1e-5)
    assert not maps.grad[:, 2].any()
    assert maps.grad[:, 1].all()


@pytest.mark.parametrize("kwargs", [{}, {"normalize": "global"}, {"kernel": "linear"}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "maps",
    [
        torch.zeros(1, 512, 2, 2),
        torch.ones(1, 512, 2, 2),
        torch.linspace(0, 6e4, 64).view(1, -1, 1, 1),
    ],
    ids=["blank", "constant", "one position"],
)
def test_degenerate_maps_stay_finite(maps, dtype, kwargs):
    maps = maps.to(dtype, copy=True).requires_grad_()
    result = kernel_bilinear_pool(maps, **kwargs)
    (result * torch.randn_like(result)).sum().backward()
    assert result.isfinite().all()
    assert maps.grad.isfinite().all()


def test_autocast_does_not_change_the_descriptor():
    maps = torch.rand(2, 16, 4, 4).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        result = kernel_bilinear_pool(maps)
    assert result.dtype == torch.float32
    assert torch.equal(result, kernel_bilinear_pool(maps.float()))
