"""What ``TimmFeatures`` needs of timm's feature networks, and timm does not provide."""

from collections.abc import Callable
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.layers import AttentionPoolLatent
from timm.models import group_parameters
from timm.models._features import FeatureGetterNet
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from ...ops.attention import compute_class_attention
from ...utils.errors import UserError

# The timm source modules whose blocks order tokens with the class token first and patches last.
RECORDABLE_FAMILIES = (
    "vision_transformer",
    "vision_transformer_hybrid",
    "vision_transformer_relpos",
    "deit",
    "eva",
    "beit",
)


class NormedFeatures(FeatureGetterNet):
    """Feature network that keeps a transformer's final LayerNorm.

    Without that layer, a few high-norm tokens dominate the pooling.

    Attributes:
        with_class_token: Return the class token, as ``(B, C, 1, 1)``, before the maps.
    """

    with_class_token = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # timm 1.0.30 and earlier pass a subclass the arguments of its other feature networks.
        kwargs.pop("flatten_sequential", None)
        kwargs.pop("output_fmt", None)
        kwargs["norm"] = True
        super().__init__(*args, **kwargs)

    def forward(self, images: Tensor) -> list[Tensor]:
        if not self.with_class_token:
            return super().forward(images)
        model: Any = self.model
        stages = model.forward_intermediates(
            images, self.out_indices, return_prefix_tokens=True, norm=True, intermediates_only=True
        )
        prefix_tokens = stages[-1][1]
        return [prefix_tokens[:, 0, :, None, None], *(patches for patches, _ in stages)]


class PooledFeatures(NormedFeatures):
    """Feature network that uses an attention pool's output, as in SigLIP, as the class token."""

    def __init__(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        pool = getattr(model, "attn_pool", None)  # timm prunes it with the classifier.
        super().__init__(model, *args, **kwargs)
        if isinstance(pool, AttentionPoolLatent) and model.cls_token is None:
            self.pool = pool

    def forward(self, images: Tensor) -> list[Tensor]:
        if "pool" not in self:
            return super().forward(images)
        # The pool runs last, so that AttentionRecorder records its attention.
        maps = FeatureGetterNet.forward(self, images)
        pooled = self["pool"](maps[-1].flatten(2).mT)
        return [pooled[:, :, None, None], *maps] if self.with_class_token else maps


class AttentionRecorder(TorchFunctionMode):
    """Context manager that records the queries and keys of the last attention call inside it.

    They are recorded after any normalisation and rotary embedding, for every block type, and
    nothing is computed twice. Unlike a hook, the recorder is local to one call in one thread, and
    leaves no state on the network.
    """

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            self.query = args[0]
            self.key = args[1]
            self.bias = kwargs.get("attn_mask")
        return func(*args, **kwargs)

    def compute_weights(self, height: int, width: int) -> Tensor:
        """Return the class token's attention as ``(B, 1, height, width)``, with a mean of 1."""
        weights = compute_class_attention(self.query, self.key, height * width, self.bias)
        return weights.reshape(-1, 1, height, width)


def enable_fused_attention(network: nn.Module) -> None:
    """Override ``TIMM_FUSED_ATTN=0`` and timm's export mode, which bypass the recorded call."""
    layer: Any
    for layer in network.modules():
        if hasattr(layer, "fused_attn"):
            layer.fused_attn = True


def forward_with_checkpointing(net: Any, images: Tensor) -> list[Tensor]:
    """Run a timm ``FeatureListNet``, saving only each stage's input for the backward pass.

    timm's gradient checkpointing wraps single layers, which saves no memory in a flat network such
    as VGG.
    """
    stage_ends = {stage["module"].replace(".", "_") for stage in net.feature_info.info}
    features = images
    stage_layers = []
    outputs = []
    for name, layer in net.items():
        stage_layers.append(layer)
        if name in stage_ends or name in net.return_layers:
            features = checkpoint(nn.Sequential(*stage_layers), features, use_reentrant=False)
            stage_layers = []
        if name in net.return_layers:
            outputs.append(features)
    return outputs


def compute_parameter_depths(
    net: nn.Module, model_name: str, model_kwargs: dict, coarse: bool
) -> dict[str, int]:
    """Assign each parameter of a feature network to one of timm's parameter groups.

    Args:
        net: The feature network.
        model_name, model_kwargs: The ``timm.create_model`` arguments of the full model.
        coarse: Group by stage instead of by block.

    Returns:
        The group index of each parameter name, from 0 for the stem.
    """
    # A feature network has no group matcher, and joins some of its names with underscores.
    with torch.random.fork_rng(devices=[]):
        full_model: Any = timm.create_model(model_name, **model_kwargs)
    if not hasattr(full_model, "group_matcher"):
        raise UserError(f"timm has no parameter groups for {model_name}: use one learning rate")
    groups = group_parameters(full_model, full_model.group_matcher(coarse=coarse), reverse=True)
    group_by_flat_name = {name.replace(".", "_"): group for name, group in groups.items()}
    depths = {}
    depth = 0
    for name, _ in net.named_parameters():
        # A parameter that is in no group gets the depth of the previous parameter.
        depth = group_by_flat_name.get(name.removeprefix("model.").replace(".", "_"), depth)
        depths[name] = depth
    ranks = {depth: rank for rank, depth in enumerate(sorted(set(depths.values())))}
    return {name: ranks[depth] for name, depth in depths.items()}
