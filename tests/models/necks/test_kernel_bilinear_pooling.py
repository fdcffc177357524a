import numpy as np
import pytest
import reference
import torch
import torch.nn.functional as F
from mmpretrain.models import LinearClsHead

from dakb_mm.models import DualAttention, KernelBilinearHead, KernelBilinearPooling


def test_unstandardized_output_is_the_reference_descriptor():
    kwargs = {"theta": 2.0, "gamma": -0.1, "alpha": 0.3, "normalize": "global"}
    maps = torch.rand(1, 6, 3, 3, dtype=torch.float64)
    (result,) = KernelBilinearPooling(6, standardize=False, **kwargs)((maps,))
    np.testing.assert_allclose(result[0], reference.compute_descriptor(maps[0].numpy(), **kwargs))


def test_descriptor_equals_the_heads():
    kwargs = {"reduced_channels": 4, "first_order": 0.3, "kernel": "polynomial", "degree": 3}
    feats = (torch.rand(2, 6, 3, 3),)
    (result,) = KernelBilinearPooling(6, standardize=False, **kwargs)(feats)
    assert torch.equal(result, KernelBilinearHead(3, 6, **kwargs).pre_logits(feats))


def test_standardization_amplifies_the_difference_from_the_training_mean():
    neck = KernelBilinearPooling(6).double()
    maps = torch.rand(4, 6, 3, 3, dtype=torch.float64)
    descriptors = np.stack([reference.compute_descriptor(item.numpy()) for item in maps])
    neck((maps[:2],))
    (result,) = neck.eval()((maps,))
    mean = descriptors[:2].mean(0)
    np.testing.assert_allclose(result, mean + 50 * (descriptors - mean))


@pytest.mark.parametrize(
    ("optimizer_cls", "lr"), [(torch.optim.SGD, 0.01), (torch.optim.AdamW, 1e-4)]
)
def test_upstream_linear_head_trains_at_a_usual_learning_rate(optimizer_cls, lr):
    labels = torch.arange(40) % 4
    maps = (torch.rand(4, 32, 3, 3)[labels] + 0.5 * torch.rand(40, 32, 3, 3),)
    losses = []
    for neck in (KernelBilinearPooling(32), KernelBilinearPooling(32, standardize=False)):
        head = LinearClsHead(4, neck.descriptor_size)
        head.init_weights()
        optimizer = optimizer_cls(head.parameters(), lr)
        for _ in range(30):
            loss = F.cross_entropy(head(neck(maps)), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[0] < 1.2 and losses[1] > 1.3


def test_neck_list_compiles_without_a_graph_break():
    results = []
    maps = torch.rand(2, 12, 4, 4).requires_grad_()
    for is_compiled in (False, True):
        pooling = KernelBilinearPooling(12, solver="iterative")
        necks = torch.nn.Sequential(DualAttention(12), pooling)
        run = torch.compile(necks, fullgraph=True, backend="aot_eager") if is_compiled else necks
        (output,) = run((maps,))
        gradients = torch.autograd.grad(output.sum(), maps)
        results.append((output, gradients, pooling.standardization.centre))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
