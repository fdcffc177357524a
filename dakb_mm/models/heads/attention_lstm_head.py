"""Attention LSTM head."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from ...utils.errors import UserError
from ..utils.feature_maps import FeatureMaps, validate_maps
from .base_heads import DescriptorHead

# At full weight, the untrained levels dominate the pretrained features and destabilise training.
_LEVEL_WEIGHT_WITH_SHORTCUT = 0.2


@MODELS.register_module()
class AttentionLSTMHead(DescriptorHead):
    """Attention LSTM head, which runs over the pooled pyramid levels and classifies all its states.

    It follows Yang and Song. See docs/pyramid.md.

    Args:
        num_classes: The number of classes.
        in_channels: Channels of each map. The LSTM needs them equal, as a pyramid makes them.
        hidden_channels: The width of the LSTM's state.
        lstm: False classifies the pooled levels themselves.
        gate: Multiply the LSTM's input by an attention gate. Without the LSTM there is none.
        loss, topk, cal_acc, init_cfg: As for ``ClsHead``; the default loss is cross-entropy.
        batch_norm: Normalise each pooled level first.
        shortcut: The last map comes from the backbone, and bypasses the LSTM.
    """

    takes_all_maps = True

    def __init__(
        self,
        num_classes: int,
        in_channels: Sequence[int],
        hidden_channels: int = 256,
        lstm: bool = True,
        gate: bool = True,
        loss: dict | nn.Module | None = None,
        topk: int | tuple[int, ...] = (1,),
        cal_acc: bool = False,
        init_cfg: dict | None = None,
        batch_norm: bool = True,
        shortcut: bool = False,
    ) -> None:
        super().__init__(num_classes, loss, topk, cal_acc, init_cfg)
        self.in_channels = list(in_channels)
        widths = self.in_channels[:-1] if shortcut else self.in_channels
        self.level_count = len(widths)
        if not widths or (lstm and len(set(widths)) > 1):
            raise UserError(
                f"the LSTM needs maps of one width, not {widths}: put an AttentionPyramid neck "
                "before it, with the same shortcut setting as the head"
            )
        self.norms = nn.ModuleList(
            _LevelNorm(width) if batch_norm else nn.Identity() for width in widths
        )
        self.lstm = nn.LSTMCell(widths[0], hidden_channels) if lstm else None
        self.gate = nn.Linear(widths[0] + hidden_channels, widths[0]) if lstm and gate else None
        encoding_size = self.level_count * hidden_channels if lstm else sum(widths)
        shortcut_size = self.in_channels[-1] if shortcut else 0
        self.add_classifier(encoding_size + shortcut_size)

    def pre_logits(self, feats: FeatureMaps) -> Tensor:
        """Return ``(B, D)``: the layer-normalised hidden states, followed by any shortcut."""
        validate_maps(feats, self.in_channels, "head")
        means = [features.mean((2, 3)) for features in feats]
        levels = [norm(mean) for norm, mean in zip(self.norms, means, strict=False)]
        encoding = self._encode_levels(levels)
        shortcut = means[self.level_count :]
        if not shortcut:
            return encoding
        return torch.cat([_LEVEL_WEIGHT_WITH_SHORTCUT * encoding, *shortcut], dim=1)

    def _encode_levels(self, pooled: list[Tensor]) -> Tensor:
        if self.lstm is None:
            return torch.cat(pooled, dim=1)
        hidden = cell = pooled[0].new_zeros(pooled[0].shape[0], self.lstm.hidden_size)
        states = []
        for level in pooled:
            if self.gate is not None:
                level = level * self.gate(torch.cat([level, hidden], dim=1)).sigmoid()
            hidden, cell = self.lstm(level, (hidden, cell))
            states.append(hidden)
        # Hidden states start small. Unnormalised, they keep the accuracy at chance level for long.
        concatenated = torch.cat(states, dim=1)
        return F.layer_norm(concatenated, concatenated.shape[1:])


class _LevelNorm(nn.BatchNorm1d):
    """Batch norm that uses its running statistics for a training batch of size 1."""

    def forward(self, level: Tensor) -> Tensor:
        if self.training and len(level) == 1:
            return F.batch_norm(level, self.running_mean, self.running_var, self.weight, self.bias)
        return super().forward(level)
