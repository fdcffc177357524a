import numpy as np
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st

from dakb_mm.models import DualAttention
from dakb_mm.ops import kernel_bilinear_pool

_REFERENCE_NAMES = {
    "channel_squeeze.weight": "squeeze",
    "channel_expand.weight": "expand",
    "spatial_conv.weight": "window",
}


def make_random_neck(**gates):
    neck = DualAttention(6, **gates).double()
    for weight in neck.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return neck


def get_reference_weights(neck):
    return {
        _REFERENCE_NAMES[name]: weight.squeeze().numpy()
        for name, weight in neck.state_dict().items()
    }


@given(st.sampled_from([{}, {"channel": False}, {"spatial": False}]), st.integers(1, 5))
def test_output_matches_reference(gates, height):
    neck = make_random_neck(**gates)
    maps = torch.randn(2, 6, height, 4, dtype=torch.float64)
    weights = get_reference_weights(neck)
    expected = [reference.apply_dual_attention(features.numpy(), **weights) for features in maps]
    np.testing.assert_allclose(neck((maps,))[0].detach(), expected, atol=1e-12)


def test_gradients_match_finite_differences():
    neck = make_random_neck()
    maps = torch.randn(1, 6, 3, 4, dtype=torch.float64, requires_grad=True)
    neck((maps,))[0].square().sum().backward()
    inputs = {"features": maps[0].detach().numpy(), **get_reference_weights(neck)}
    gradients = {_REFERENCE_NAMES[name]: weight.grad for name, weight in neck.named_parameters()}
    for name, gradient in {"features": maps.grad, **gradients}.items():
        expected = reference.estimate_gradient(
            lambda x, name=name: (reference.apply_dual_attention(**{**inputs, name: x}) ** 2).sum(),
            inputs[name],
        )
        np.testing.assert_allclose(gradient.squeeze(), expected, atol=1e-5)
    assert torch.autograd.gradcheck(lambda x: neck((x,))[0], maps)


def test_untrained_neck_only_scales_the_last_map():
    neck = DualAttention(6)
    first = torch.rand(1, 3, 8, 8)
    last = torch.rand(1, 6, 4, 4)
    neck.init_weights()
    result = neck((first, last))
    assert result[0] is first
    torch.testing.assert_close(result[1], 3 * last)


def test_only_global_normalization_preserves_a_channel_only_gate():
    maps = torch.rand(1, 6, 4, 4, dtype=torch.float64)
    (gated,) = make_random_neck(spatial=False)((maps,))
    for normalize, is_cancelled in (("channel", True), ("global", False)):
        pair = [kernel_bilinear_pool(features, normalize=normalize) for features in (maps, gated)]
        assert torch.allclose(*pair) == is_cancelled


def test_channel_mismatch_error_names_the_config_key():
    with pytest.raises(ValueError, match=r"set model\.neck\.in_channels=8"):
        DualAttention(6)((torch.rand(1, 8, 2, 2),))
