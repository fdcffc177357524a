import numpy as np
import pytest
import reference
import torch
import torch.nn.functional as F

from dakb_mm.models import AttentionLSTMHead


def get_numpy_state(module):
    return {name: weight.numpy() for name, weight in module.state_dict().items()}


def make_random_maps(*channels):
    sizes = [(7, 10), (4, 5), (2, 3)]
    return tuple(
        torch.randn(2, count, *size).double() for count, size in zip(channels, sizes, strict=True)
    )


def test_gated_lstm_equals_the_reference():
    head = AttentionLSTMHead(3, [4, 4, 4], hidden_channels=5, batch_norm=False).double()
    maps = make_random_maps(4, 4, 4)
    expected = reference.apply_attention_lstm(
        [features[1].numpy().mean((1, 2)) for features in maps], get_numpy_state(head)
    )
    np.testing.assert_allclose(head.pre_logits(maps)[1].detach(), expected, atol=1e-12)
    inputs = [features.requires_grad_() for features in maps]
    assert torch.autograd.gradcheck(lambda *levels: head(levels), inputs, fast_mode=True)


@pytest.mark.parametrize("gate", [True, False], ids=["saturated", "disabled"])
def test_ungated_head_matches_torch_lstm(gate):
    head = AttentionLSTMHead(3, [4, 4, 4], 5, gate=gate, batch_norm=False).double()
    maps = make_random_maps(4, 4, 4)
    if gate:
        torch.nn.init.constant_(head.gate.bias, 100)
    cell = torch.nn.LSTMCell(4, 5).double()
    state = None
    expected = []
    cell.load_state_dict(head.lstm.state_dict())
    for level in maps:
        state = cell(level.mean((2, 3)), state)
        expected.append(state[0])
    torch.testing.assert_close(
        head.pre_logits(maps), F.layer_norm(torch.cat(expected, dim=1), [15])
    )
