"""Attention weighting neck: a spatial gate from a pretrained ViT's attention."""

from mmengine.model import BaseModule
from mmpretrain.registry import MODELS
from torch import Tensor

from ...ops.attention import apply_spatial_weights
from ...utils.errors import UserError
from ..utils.feature_maps import FeatureMaps


@MODELS.register_module()
class AttentionWeighting(BaseModule):
    """Attention weighting neck, which weights a ViT's patches by its class token's attention.

    It needs ``TimmFeatures(class_attention=True)``, and has no parameters. A ViT with an attention
    pool, such as SigLIP, is weighted by that pool's attention. The map of a network with neither is
    unchanged.

    Args:
        power: The map is multiplied by this power of the attention. With 0.5, bilinear pooling
            becomes an attention-weighted mean of outer products.
    """

    def __init__(self, power: float = 0.5) -> None:
        super().__init__()
        if not (isinstance(power, int | float) and 0 < power <= 2):
            raise UserError(f"power must be above 0 and at most 2, not {power!r}")
        self.power = power

    def forward(self, feats: FeatureMaps) -> FeatureMaps:
        """Map ``(..., attention, last map)`` to ``(..., weighted last map)``."""
        return (*feats[:-2], apply_spatial_weights(feats[-1], _get_attention(feats), self.power))

    def heat_maps(self, feats: FeatureMaps) -> dict[str, Tensor]:
        """Return the ``(B, h, w)`` attention by caption, from the neck's input."""
        weights = _get_attention(feats)[:, 0]
        return {} if weights.shape[1:] == (1, 1) else {"Attention weights": weights}

    def extra_repr(self) -> str:
        return f"power={self.power}"


def _get_attention(feats: FeatureMaps) -> Tensor:
    if isinstance(feats, Tensor) or len(feats) < 2 or feats[-2].shape[1] != 1:
        raise UserError(
            "AttentionWeighting gets no attention from the backbone: use TimmFeatures with "
            "model.backbone.class_attention=True, or set model.neck=None"
        )
    return feats[-2]
