"""Class token neck."""

from mmengine.model import BaseModule
from mmpretrain.registry import MODELS

from ...utils.errors import UserError
from ..utils.feature_maps import FeatureMaps


@MODELS.register_module()
class ClassToken(BaseModule):
    """Class token neck. Before a ``LinearClsHead``, it makes a linear probe of a ViT."""

    def forward(self, feats: FeatureMaps) -> FeatureMaps:
        """Map the output of ``TimmFeatures(class_token=True)`` to one ``(B, C)`` vector."""
        if len(feats) < 2 or feats[0].shape[1:] != (feats[-1].shape[1], 1, 1):
            raise UserError(
                "ClassToken gets no class token: use a ViT, with model.backbone.class_token=True"
            )
        return (feats[0].flatten(1),)
