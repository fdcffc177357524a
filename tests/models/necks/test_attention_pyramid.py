import numpy as np
import reference
import torch

from dakb_mm.models import AttentionPyramid


def get_numpy_state(module):
    return {name: weight.numpy() for name, weight in module.state_dict().items()}


def make_random_maps(*channels):
    sizes = [(7, 10), (4, 5), (2, 3)]
    return tuple(
        torch.randn(2, count, *size).double() for count, size in zip(channels, sizes, strict=True)
    )


def test_neck_equals_the_reference():
    neck = AttentionPyramid([3, 5, 6], 4, reduction=2).double()
    maps = make_random_maps(3, 5, 6)
    for weight in neck.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    expected = reference.apply_attention_pyramid(
        [features[1].numpy() for features in maps], get_numpy_state(neck)
    )
    for level, expected_level in zip(neck(maps), expected, strict=True):
        np.testing.assert_allclose(level[1].detach(), expected_level, atol=1e-12)
