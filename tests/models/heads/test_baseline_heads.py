import numpy as np
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st

from dakb_mm.models import BilinearHead, CompactBilinearHead, KernelPoolingHead

HEADS = {
    "bcnn": lambda channels: BilinearHead(3, channels),
    "improved": lambda channels: BilinearHead(3, channels, method="improved"),
    "isqrt": lambda channels: BilinearHead(3, channels, method="isqrt"),
    "tensor_sketch": lambda channels: CompactBilinearHead(3, channels, sketch_size=11),
    "random_maclaurin": lambda channels: CompactBilinearHead(3, channels, "random_maclaurin", 11),
    "kernel_pooling": lambda channels: KernelPoolingHead(3, channels, sketch_size=11),
}
shapes = st.tuples(st.integers(1, 3), st.integers(2, 7), st.integers(1, 3), st.integers(2, 4))


def compute_expected_descriptor(name, head, features):
    state = {key: value.numpy() for key, value in head.state_dict().items()}
    if name == "isqrt":
        return reference.compute_isqrt_cov(features)
    if name == "tensor_sketch":
        return reference.compute_tensor_sketch(features, state["bins"], state["signs"], 11)
    if name == "random_maclaurin":
        return reference.compute_random_maclaurin(features, state["signs"])
    if name == "kernel_pooling":
        weights = 1 / np.sqrt([1, 1, 2, 6, 24])
        return reference.compute_kernel_pooling(
            features, state["bins"], state["signs"], weights, 11
        )
    full = reference.compute_full_bilinear(features, improved=name == "improved")
    return (full * np.sqrt(2 - np.eye(len(full))))[np.triu_indices(len(full))]


@pytest.mark.parametrize("name", HEADS)
@given(shapes, st.integers(0, 2**31))
def test_output_matches_reference(name, shape, seed):
    maps = np.random.default_rng(seed).normal(size=shape)
    head = HEADS[name](shape[1])
    result = head.pre_logits((torch.from_numpy(maps),)).detach()
    expected = [compute_expected_descriptor(name, head, features) for features in maps]
    np.testing.assert_allclose(result, expected, atol=1e-6)


@pytest.mark.parametrize("name", HEADS)
def test_gradcheck(name):
    head = HEADS[name](5)
    maps = torch.rand(2, 5, 3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: head.pre_logits((x,)), maps)


@pytest.mark.parametrize("name", HEADS)
def test_zero_maps_and_channels_stay_finite_under_autocast(name):
    maps = torch.rand(2, 6, 2, 2)
    maps[0] = 0
    maps[1, :3] = 0
    maps = maps.bfloat16().requires_grad_()
    with torch.autocast("cpu"):
        descriptors = HEADS[name](6).pre_logits((maps,))
    (descriptors * torch.randn_like(descriptors)).sum().backward()
    assert descriptors.dtype == torch.float32
    assert descriptors.isfinite().all() and maps.grad.isfinite().all()


@pytest.mark.parametrize("name", HEADS)
def test_state_dict_contains_random_buffers_under_pinned_keys(name):
    trained = HEADS[name](6)
    loaded = HEADS[name](6)
    feats = (torch.rand(1, 6, 2, 2),)
    loaded.load_state_dict(trained.state_dict())
    assert torch.equal(loaded(feats), trained(feats))
    extra_keys = {
        "tensor_sketch": {"bins", "signs"},
        "random_maclaurin": {"signs"},
        "kernel_pooling": {"bins", "signs", "order_weights"},
    }
    classifier = (f"fc.{name}" for name in ("weight", "bias", "gain", "centre", "steps"))
    assert set(trained.state_dict()) == {*classifier, *extra_keys.get(name, ())}


@pytest.mark.parametrize(
    ("head_cls", "invalid_kwargs"),
    [
        (BilinearHead, {"method": "cnn"}),
        (CompactBilinearHead, {"sketch": "ts"}),
        (CompactBilinearHead, {"sketch_size": 0}),
        (KernelPoolingHead, {"order": 1}),
    ],
)
def test_invalid_argument_is_named_in_the_error(head_cls, invalid_kwargs):
    with pytest.raises(ValueError, match=next(iter(invalid_kwargs))):
        head_cls(3, 6, **invalid_kwargs)
