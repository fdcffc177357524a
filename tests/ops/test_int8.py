import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dakb_mm.models import TimmFeatures, contract
from dakb_mm.ops.int8 import Int8LinearMode, has_fast_cpu_int8, int8_linear

needs_int8 = pytest.mark.skipif(
    not has_fast_cpu_int8(), reason="this CPU has no fast int8 matrix multiplication"
)


@needs_int8
@given(shape=st.sampled_from([(96, 32), (32, 128), (50, 70)]), offset=st.floats(-20, 20))
def test_int8_linear_matches_float64_for_tokens_of_any_magnitude(shape, offset):
    layer = nn.Linear(*shape)
    tokens = (torch.randn(2, 9, shape[0]) + offset) * torch.logspace(-2, 3, 9)[:, None]
    expected = F.linear(tokens.double(), layer.weight.double())
    errors = (int8_linear(tokens, layer.weight, layer.bias) - layer.bias - expected).norm(dim=2)
    assert (errors / expected.norm(dim=2)).max() < 0.03


@needs_int8
def test_modified_weight_is_repacked():
    layer = nn.Linear(512, 512, bias=False)
    tokens = torch.randn(3, 512)
    with Int8LinearMode():
        before = layer(tokens)
        layer.weight.data.neg_()
        torch.testing.assert_close(layer(tokens), -before)
    assert not torch.equal(layer(tokens), -before)


@needs_int8
@pytest.mark.parametrize(
    ("int8", "precision", "is_exact"),
    [(True, "auto", False), (True, "full", True), (False, "auto", True)],
)
def test_int8_requires_opt_in_and_a_frozen_pass(int8, precision, is_exact):
    backbone = TimmFeatures(
        "test_vit", int8=int8, timm_options={"embed_dim": 256, "depth": 2}
    ).eval()
    images = torch.randn(3, 3, 32, 32)
    (expected,) = backbone(images)
    contract.choose_precision(backbone, torch.device("cpu"), precision)
    assert torch.equal(backbone(images)[0], expected)
    with torch.no_grad():
        (result,) = backbone(images)
        (unbatched,) = backbone(images[:1])
    assert torch.allclose(result, expected, atol=1e-5) == is_exact
    assert torch.cosine_similarity(result, expected).min() > 0.999
    assert torch.cosine_similarity(unbatched, result[:1]).min() > 0.9999
