import numpy as np
import pytest
import reference
import torch
import torch.nn.functional as F
from helpers import build_data_samples
from mmpretrain.models import CutMix, Mixup

from dakb_mm.models import DualAttention, KernelBilinearHead


def test_pooling_arguments_affect_the_descriptor():
    kwargs = {"theta": 2.0, "gamma": -0.1, "alpha": 0.3, "normalize": "global"}
    maps = torch.rand(1, 6, 3, 3, dtype=torch.float64)
    result = KernelBilinearHead(3, 6, **kwargs).pre_logits((maps,))
    np.testing.assert_allclose(result[0], reference.compute_descriptor(maps[0].numpy(), **kwargs))


@pytest.mark.parametrize("with_token", [False, True])
def test_first_order_values_follow_the_triangle(with_token):
    maps = torch.rand(1, 6, 3, 3).double()
    token = torch.randn(1, 6, 1, 1).double()
    feats = (token, maps) if with_token else (maps,)
    result = KernelBilinearHead(3, 6, first_order=0.64).pre_logits(feats)[0]
    mean = feats[0][0].numpy().mean((1, 2))
    parts = 0.6 * reference.compute_descriptor(maps[0].numpy()), 0.8 * mean / np.linalg.norm(mean)
    np.testing.assert_allclose(result, np.concatenate(parts))


def test_label_smoothing():
    loss = {"type": "LabelSmoothLoss", "label_smooth_val": 0.2, "mode": "original"}
    head = KernelBilinearHead(3, 6, loss=loss)
    feats = (torch.rand(2, 6, 3, 3),)
    torch.nn.init.normal_(head.fc.weight)
    expected = F.cross_entropy(head(feats), torch.tensor([2, 0]), label_smoothing=0.2)
    torch.testing.assert_close(head.loss(feats, build_data_samples(2, 0))["loss"], expected)


@pytest.mark.parametrize("mix", [Mixup, CutMix])
def test_mixed_labels(mix):
    head = KernelBilinearHead(4, 6, loss={"type": "CrossEntropyLoss", "use_soft": True})
    torch.nn.init.normal_(head.fc.weight)
    maps, scores = mix(alpha=50.0)(torch.rand(4, 6, 8, 8), torch.eye(4))
    samples = [
        sample.set_gt_score(score)
        for sample, score in zip(build_data_samples(0, 1, 2, 3), scores, strict=True)
    ]
    assert scores.min(1).values.max() == 0 < scores.max(1).values.min() < 1
    expected = F.cross_entropy(head((maps,)), scores)
    torch.testing.assert_close(head.loss((maps,), samples)["loss"], expected)


@pytest.mark.parametrize(
    ("channels", "requested", "width"),
    [(512, "auto", 131_328), (2048, "auto", 32_896), (64, 8, 36), (600, None, 180_300)],
)
def test_only_wide_maps_are_reduced_by_default(channels, requested, width):
    head = KernelBilinearHead(2, channels, reduced_channels=requested)
    assert head.pre_logits((torch.rand(1, channels, 2, 2),)).shape == (1, width)


@pytest.mark.parametrize(
    "invalid_kwargs",
    [
        {"kernel": "cosine"},
        {"normalize": "l2"},
        {"reduced_channels": 9},
        {"theta": 0},
        {"degree": 1.5},
        {"first_order": 2},
    ],
)
def test_invalid_argument_is_named_in_the_error(invalid_kwargs):
    with pytest.raises(ValueError, match=next(iter(invalid_kwargs))):
        KernelBilinearHead(3, 6, **invalid_kwargs)


def test_neck_and_iterative_head_compile_without_a_graph_break():
    head = KernelBilinearHead(3, 12, reduced_channels=8, solver="iterative")
    model = torch.nn.Sequential(DualAttention(12), head)
    maps = torch.rand(2, 12, 4, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    results = []
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        logits = run((maps,))
        results.append((logits, *torch.autograd.grad(logits.sum(), maps)))
    torch.testing.assert_close(*results)
