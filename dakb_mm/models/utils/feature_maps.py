"""Validation of the feature maps that necks and heads receive.

``config_key`` is ``'neck'`` or ``'head'``, and names the module in error messages.
"""

from torch import Tensor

from ...utils.errors import UserError

FeatureMaps = tuple[Tensor, ...]


def require_channels(config_key: str, expected: int | list[int], actual: int | list[int]) -> None:
    """Raise ``UserError`` if the channel counts differ."""
    if expected != actual:
        raise UserError(
            f"the {config_key} expects {expected} channels but receives {actual}: "
            f"set model.{config_key}.in_channels={str(actual).replace(' ', '')}"
        )


def get_last_map(feats: FeatureMaps, channels: int, config_key: str) -> Tensor:
    """Return the last map, after checking that it has shape ``(B, channels, h, w)``."""
    _require_maps(feats, config_key)
    require_channels(config_key, channels, feats[-1].shape[1])
    return feats[-1]


def validate_maps(feats: FeatureMaps, channels: list[int], config_key: str) -> None:
    """Raise ``UserError`` unless ``feats`` holds feature maps with these channel counts."""
    _require_maps(feats, config_key)
    require_channels(config_key, channels, [features.shape[1] for features in feats])


def _require_maps(feats: FeatureMaps, config_key: str) -> None:
    if isinstance(feats, Tensor):
        raise UserError(f"the {config_key} takes a tuple of feature maps: pass (features,)")
    if feats[-1].ndim != 4:
        raise UserError(
            f"the {config_key} needs a (batch, channels, height, width) map, not shape "
            f"{tuple(feats[-1].shape)}: remove any pooling before it, or for MMPretrain's "
            "VGG set model.backbone.num_classes=-1"
        )
