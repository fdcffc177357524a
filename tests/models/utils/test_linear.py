import numpy as np
import pytest
import torch
from helpers import build_data_samples
from mmpretrain.registry import MODELS

from dakb_mm.models import KernelBilinearHead
from dakb_mm.models.utils.linear import StandardizedLinear


def test_classifier_equals_its_formula_with_a_running_mean():
    layer = StandardizedLinear(4, 3).double()
    batches = torch.rand(14, 5, 4).double()
    torch.nn.init.normal_(layer.weight)
    centre = np.zeros(4)
    for step, batch in enumerate(batches.numpy(), start=1):
        centre += max(1 / step, 0.1) * (batch.mean(0) - centre)
        expected = 50 * (batch - centre) @ layer.weight.detach().numpy().T
        np.testing.assert_allclose(layer(torch.from_numpy(batch)).detach(), expected, atol=1e-5)
    layer(batches[0] * torch.inf)
    layer.eval()(batches[0])
    np.testing.assert_allclose(layer.centre, centre, atol=1e-7)


def test_loading_plain_linear_weights_preserves_the_logits():
    plain = KernelBilinearHead(3, 8, standardize=False)
    head = KernelBilinearHead(3, 8)
    maps = (torch.rand(5, 8, 3, 3),)
    head.load_state_dict(plain.state_dict())
    head.init_weights()
    for is_training in (False, True, True):
        torch.testing.assert_close(head.train(is_training)(maps), plain(maps))
    assert head.fc.gain == 50 and head.fc.centre.any()
    assert list(head.state_dict()) == [
        f"fc.{key}" for key in ("weight", "bias", "gain", "centre", "steps")
    ]


def test_upstream_init_cfg_leaves_the_untrained_classifier_at_zero():
    config = {
        "type": "ImageClassifier",
        "backbone": {"type": "TimmFeatures", "model_name": "test_resnet"},
        "head": {"type": "KernelBilinearHead", "num_classes": 4, "in_channels": 96},
        "init_cfg": {"type": "TruncNormal", "layer": "Linear", "std": 0.02},
    }
    model = MODELS.build(config)
    model.init_weights()
    loss = model.loss(torch.randn(2, 3, 64, 64), build_data_samples(0, 1))["loss"]
    assert loss.item() == pytest.approx(np.log(4))


def test_training_pass_does_not_shift_assigned_logits():
    layer = StandardizedLinear(4, 3)
    weight, bias, descriptors = torch.randn(3, 4), torch.randn(3), torch.rand(5, 4)
    layer.assign(weight, bias, descriptors.mean(0))
    for batch in descriptors.split(2):
        expected = batch.double() @ weight.double().T + bias
        np.testing.assert_allclose(layer(batch).detach(), expected, atol=1e-5)
