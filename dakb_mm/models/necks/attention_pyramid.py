"""Feature pyramid neck with channel gates."""

from collections.abc import Sequence

from mmengine.model import BaseModule
from mmpretrain.registry import MODELS
from torch import nn
from torchvision.ops import FeaturePyramidNetwork

from ...utils.errors import UserError
from ..utils.feature_maps import FeatureMaps, validate_maps


@MODELS.register_module()
class AttentionPyramid(BaseModule):
    """Feature pyramid neck: a top-down pyramid, then a bottom-up path of channel gates.

    It follows Yang and Song, who build on AP-CNN (Ding et al. 2021). See docs/pyramid.md.

    Args:
        in_channels: Channels of each map, finest first.
        out_channels: Channels of every output map.
        bottom_up: False gives a plain feature pyramid.
        reduction: A gate's hidden width is ``out_channels // reduction``.
        init_cfg: As for any ``BaseModule``.
        shortcut: Append the backbone's last map to the output, for a head with ``shortcut=True``.
    """

    takes_all_maps = True

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: int = 256,
        bottom_up: bool = True,
        reduction: int = 16,
        init_cfg: dict | None = None,
        shortcut: bool = False,
    ) -> None:
        super().__init__(init_cfg)
        if not 1 <= reduction <= out_channels:
            raise UserError(f"reduction must be from 1 to {out_channels}, not {reduction!r}")
        self.in_channels = list(in_channels)
        self.shortcut = shortcut
        self.top_down = FeaturePyramidNetwork(self.in_channels, out_channels)
        self.gates = None
        if bottom_up:
            hidden = out_channels // reduction
            self.gates = nn.ModuleList(
                nn.Sequential(
                    nn.Linear(out_channels, hidden, bias=False),
                    nn.ReLU(),
                    nn.Linear(hidden, out_channels, bias=False),
                    nn.Sigmoid(),
                )
                for _ in self.in_channels
            )

    def forward(self, feats: FeatureMaps) -> FeatureMaps:
        """Return one ``(B, out_channels, h, w)`` map per input map, at that map's size."""
        validate_maps(feats, self.in_channels, "neck")
        named_maps = {str(index): features for index, features in enumerate(feats)}
        levels = self.top_down(named_maps).values()
        shortcut = feats[-1:] if self.shortcut else ()
        if self.gates is None:
            return (*levels, *shortcut)
        gated_levels = []
        gate = None
        for features, gate_layer in zip(levels, self.gates, strict=True):
            level_gate = gate_layer(features.mean((2, 3)))
            gate = level_gate if gate is None else (level_gate + gate) / 2
            gated_levels.append(features * gate[..., None, None])
        return (*gated_levels, *shortcut)
