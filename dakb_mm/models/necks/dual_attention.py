"""Dual attention neck."""

from typing import Any

from mmengine.model import BaseModule
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from ...ops import compute_channel_gate, compute_spatial_gate
from ...utils.errors import UserError
from ..utils.feature_maps import FeatureMaps, get_last_map


@MODELS.register_module()
class DualAttention(BaseModule):
    """Dual attention neck, with residual channel and spatial gates: ``(1 + Mc) F + (1 + Ms) F``.

    This is the neck of DAKB (Zhu et al. 2022). It reweights the last map and returns the others
    unchanged. Each gate's last layer starts at zero, so an untrained neck only scales its input.

    Args:
        in_channels: Channels of the map.
        reduction: The channel gate's hidden width is ``in_channels // reduction``.
        channel: Keep the first term. Alone it makes CAKB, whose head needs
            ``normalize='global'``: normalising each channel would cancel the gate.
        spatial: Keep the second term. Alone it makes SAKB.
        init_cfg: As for any ``BaseModule``.
    """

    def __init__(
        self,
        in_channels: int,
        reduction: int = 2,
        channel: bool = True,
        spatial: bool = True,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(init_cfg)
        if not (channel or spatial):
            raise UserError("DualAttention needs channel or spatial; for neither, set neck=None")
        if not 1 <= reduction <= in_channels:
            raise UserError(f"reduction must be from 1 to {in_channels}, not {reduction!r}")
        self.in_channels = in_channels
        self.channel = channel
        self.spatial = spatial
        self.only_scales_channels = not spatial
        if channel:
            hidden = in_channels // reduction
            self.channel_squeeze = nn.Conv2d(in_channels, hidden, 1, bias=False)
            self.channel_expand = nn.Conv2d(hidden, in_channels, 1, bias=False)
            nn.init.zeros_(self.channel_expand.weight)
        if spatial:
            self.spatial_conv = nn.Conv2d(1, 1, 3, padding=1, bias=False)
            nn.init.zeros_(self.spatial_conv.weight)

    def forward(self, feats: FeatureMaps) -> FeatureMaps:
        """Return ``feats`` with its last map, ``(B, in_channels, h, w)``, reweighted."""
        features = get_last_map(feats, self.in_channels, "neck")
        return (*feats[:-1], features * self.compute_gain(features))

    def compute_gain(self, features: Tensor) -> Tensor:
        """Return ``(1 + Mc) + (1 + Ms)``, so that the feature map is multiplied only once."""
        gain: Any = 2 if self.channel and self.spatial else 1
        if self.channel:
            weights = (self.channel_squeeze.weight, self.channel_expand.weight)
            gain = gain + compute_channel_gate(features, *weights)
        if self.spatial:
            gain = gain + compute_spatial_gate(features, self.spatial_conv.weight)
        return gain

    def heat_maps(self, feats: FeatureMaps) -> dict[str, Tensor]:
        """Return the ``(B, h, w)`` spatial gate by caption, from the neck's input."""
        if not self.spatial:
            return {}
        return {"Spatial gate": compute_spatial_gate(feats[-1], self.spatial_conv.weight)[:, 0]}
