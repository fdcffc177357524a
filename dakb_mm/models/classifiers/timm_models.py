"""DAKB as timm models, for use in a custom training loop."""

import inspect
import textwrap
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import timm
import torch.nn.functional as F
from timm.models import generate_default_cfgs, register_model
from timm.models._features import feature_take_indices
from torch import Tensor, nn

from ...utils.errors import UserError
from ..backbones.pretrained import SkipInitMode
from ..backbones.timm_features import STATISTICS_BUFFER, TimmFeatures
from ..config import NON_OUTPUT_ARGUMENTS
from ..heads.kernel_bilinear_head import KernelBilinearHead
from ..necks.attention_weighting import AttentionWeighting
from ..necks.dual_attention import DualAttention

_DEFAULT_BACKBONE = "vgg16.tv_in1k"
# The arguments that each fixed name stands for.
_VARIANTS: dict[str, dict[str, Any]] = {
    "dakb_vgg16": {"backbone": _DEFAULT_BACKBONE},
    "dakb_resnet18": {"backbone": "resnet18.tv_in1k"},
    "dakb_resnet50": {"backbone": "resnet50.tv_in1k"},
    "dakb_convnext_tiny": {"backbone": "convnext_tiny.fb_in22k"},
    "dakb_dinov2_base": {
        "backbone": "vit_base_patch14_reg4_dinov2.lvd142m",
        "class_attention": True,
    },
    "dakb_dinov2_small": {
        "backbone": "vit_small_patch14_reg4_dinov2.lvd142m",
        "class_attention": True,
    },
}
_CENTER_CROP_CFG = {"input_size": (3, 448, 448), "interpolation": "bilinear"}
_SQUASH_CFG = {"input_size": (3, 224, 224), "interpolation": "bicubic", "crop_mode": "squash"}
_COMMON_CFG = {"crop_pct": 1.0, "classifier": "head.fc"}
default_cfgs = generate_default_cfgs(
    {
        name: _COMMON_CFG | (_SQUASH_CFG if "class_attention" in variant else _CENTER_CROP_CFG)
        for name, variant in {"dakb": {}, **_VARIANTS}.items()
    }
)
_NECKS = {
    "DualAttention": DualAttention,
    "AttentionWeighting": AttentionWeighting,
    None: nn.Identity,
}
_GLOBAL_POOLS = ("dakb", "")


class DAKB(nn.Module):
    """DAKB (Zhu et al. 2022) with timm's model API and ``FineGrainedClassifier``'s state dict.

    Args:
        name: One of the registered names.
        pretrained: Load the backbone's weights. The neck and the head are untrained.
        num_classes: 0 makes the model return descriptors.
            The default is 1000, or the count in ``checkpoint_path``.
        backbone: Any ``model_name`` of ``TimmFeatures``. The default is the paper's VGG-16.
        neck: Arguments for the neck. Its ``type`` is ``'AttentionWeighting'`` with
            ``class_attention=True`` and otherwise ``'DualAttention'``. A type of None removes it.
        head: Arguments for ``KernelBilinearHead``.
        drop_rate: Dropout before the classifier.
        global_pool: ``'dakb'``, or ``''`` with no classes, to return the map.
        **kwargs: Arguments for ``TimmFeatures``, such as ``last_stride``, or else for timm's
            backbone, such as ``in_chans`` and ``drop_path_rate``.
    """

    def __init__(
        self,
        name: str,
        pretrained: bool = False,
        num_classes: int | None = None,
        backbone: str | None = None,
        neck: dict | None = None,
        head: dict | None = None,
        drop_rate: float = 0.0,
        global_pool: str = "dakb",
        **kwargs: Any,
    ) -> None:
        super().__init__()
        backbone_kwargs = _build_backbone_kwargs(name, backbone or _DEFAULT_BACKBONE, kwargs)
        # What the caller set, which takes precedence over a checkpoint's settings.
        self._arguments = {
            "name": name,
            "num_classes": num_classes,
            "backbone": backbone,
            "neck": neck or {},
            "head": head or {},
            "drop_rate": drop_rate,
            "global_pool": global_pool,
            **backbone_kwargs,
        }
        self.backbone = TimmFeatures(backbone or _DEFAULT_BACKBONE, pretrained, **backbone_kwargs)
        self.num_features = self.backbone.out_channels[-1]
        self.neck = self._build_neck(neck or {})
        head = head or {}
        if self.backbone.class_attention:
            head = {"normalize": "global", "reduced_channels": 256, **head}
        if self.backbone.class_token and head.get("first_order"):
            raise UserError(
                "head.first_order needs the class token, and timm's forward_head takes only the "
                "feature map: use mmpretrain.get_model or dakb_mm.Predictor"
            )
        self.head = KernelBilinearHead(1, self.num_features, **head)
        self.head_hidden_size = self.head.fc.in_features
        self.drop_rate = drop_rate
        self.reset_classifier(1000 if num_classes is None else num_classes, global_pool)

        stages = self.backbone.net.feature_info
        last_index = stages.info.index(stages.get_dicts()[-1])
        self.feature_info = [dict(stage) for stage in stages.info[: last_index + 1]]
        self.in_chans = backbone_kwargs["timm_options"].get("in_chans", 3)
        self.pretrained_cfg = timm.get_pretrained_cfg(name).to_dict()  # type: ignore[union-attr]
        if self.backbone.class_attention:
            self.pretrained_cfg |= _SQUASH_CFG
        if self.backbone.fixed_size:
            self.pretrained_cfg["input_size"] = (3, *self.backbone.fixed_size)
        self.pretrained_cfg |= {
            key: self.backbone.net.pretrained_cfg[key] for key in ("mean", "std")
        }
        self.default_cfg = self.pretrained_cfg

    def _build_neck(self, config: dict) -> nn.Module:
        kwargs = dict(config)
        default_type = "AttentionWeighting" if self.backbone.class_attention else "DualAttention"
        neck_type = kwargs.pop("type", default_type)
        if neck_type not in _NECKS:
            raise UserError(f"the neck's type must be one of {list(_NECKS)}, not {neck_type!r}")
        if neck_type == "DualAttention":
            kwargs["in_channels"] = self.num_features
        return _NECKS[neck_type](**kwargs)

    def load_trained_model(self, config: dict, weights: dict[str, Tensor]) -> None:
        """Rebuild this model with a checkpoint's settings, and load its weights.

        Args:
            config: The checkpoint's model config, with its defaults and without weight sources.
            weights: Its state dict.
        """
        arguments = _merge_stored_arguments(self._arguments, config)
        with SkipInitMode():
            DAKB.__init__(self, **arguments)
        weights = dict(weights)
        # timm's data loader normalises the images, so the backbone converts nothing.
        statistics = weights.pop(f"backbone.{STATISTICS_BUFFER}", None)
        stored = config.get("data_preprocessor") or {}
        if statistics is not None:
            stored = dict(zip(("mean", "std"), statistics.tolist(), strict=True))
        for key in ("mean", "std"):
            if stored.get(key):
                self.pretrained_cfg[key] = tuple(value / 255 for value in stored[key])
        if not self.num_classes:
            weights = {key: weights[key] for key in weights if not key.startswith("head.fc.")}
        try:
            self.load_state_dict(weights)
        except RuntimeError as error:
            mismatch = textwrap.shorten(str(error).splitlines()[1], 200)
            raise UserError(
                f"checkpoint_path does not fit the other arguments ({mismatch}): "
                "give only the name 'dakb' and checkpoint_path"
            ) from error

    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        pool = self.global_pool if global_pool is None else global_pool
        if pool not in _GLOBAL_POOLS or (num_classes and not pool):
            raise ValueError(
                f"DAKB is itself a pooling, so global_pool={pool!r} has no meaning: leave it out, "
                "or give '' with num_classes=0 for the feature map"
            )
        self.global_pool: str = pool
        self.num_classes = num_classes
        self.head.num_classes = num_classes
        if num_classes:
            self.head.add_classifier(self.head_hidden_size)
            self.head.fc.to(next(self.backbone.parameters())).train(self.training)
        else:
            self.head.fc = nn.Identity()  # type: ignore[assignment]

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.backbone.set_grad_checkpointing(enable)

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """Return a map from names to groups: the backbone's, then one for the neck and head."""
        depths: dict[str, int] = {}
        for name, depth in self.backbone.get_parameter_depths(coarse).items():
            module_name = name.rpartition(".")[0]
            depths[name] = depth
            depths[module_name] = depth
        head_depth = max(depths.values()) + 1
        return lambda name: depths.get(name.removeprefix("backbone.net."), head_depth)

    def no_weight_decay(self) -> set[str]:
        model: Any = getattr(self.backbone.net, "model", None)
        if not hasattr(model, "no_weight_decay"):
            return set()
        return {f"backbone.net.model.{name}" for name in model.no_weight_decay()}

    def forward_intermediates(
        self,
        images: Tensor,
        indices: int | Sequence[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """Return the result of ``forward_features``, and the maps of the stages at ``indices``."""
        if output_fmt != "NCHW":
            raise ValueError(f"output_fmt must be 'NCHW', not {output_fmt!r}")
        stage_indices = feature_take_indices(len(self.feature_info), indices)[0]  # type: ignore[arg-type]
        net = self.backbone.net
        if hasattr(getattr(net, "model", None), "forward_intermediates"):
            maps = net.model.forward_intermediates(
                images, stage_indices, norm=norm, stop_early=stop_early, intermediates_only=True
            )
            return maps if intermediates_only else (self.forward_features(images), maps)
        # A feature network joins some of its names with underscores.
        modules = {name.replace(".", "_"): module for name, module in net.named_modules()}
        stages = [
            modules[self.feature_info[index]["module"].replace(".", "_")] for index in stage_indices
        ]
        outputs: dict[nn.Module, Tensor] = {}
        with ExitStack() as hooks:
            for stage in stages:
                hooks.enter_context(
                    stage.register_forward_hook(
                        lambda module, _, output: outputs.update({module: output})
                    )
                )
            features = self.forward_features(images)
        maps = [outputs[stage] for stage in stages]
        if getattr(net, "output_fmt", None) == "NHWC":
            maps = [stage_map.permute(0, 3, 1, 2) for stage_map in maps]
        return maps if intermediates_only else (features, maps)

    def forward_features(self, images: Tensor) -> Tensor:
        """Map ``(B, 3, H, W)`` images to the neck's output, ``(B, num_features, h, w)``."""
        return self.neck(self.backbone(images))[-1]

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        """Map the neck's output to ``(B, num_classes)`` logits, or to descriptors."""
        if not self.global_pool:
            return features
        descriptors = self.head.pre_logits((features,))
        descriptors = F.dropout(descriptors, self.drop_rate, self.training)
        if pre_logits or not self.num_classes:
            return descriptors
        return self.head.fc(descriptors.to(self.head.fc.weight.dtype))

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))


def _merge_stored_arguments(arguments: dict[str, Any], config: dict) -> dict[str, Any]:
    """Add the settings of a stored model config to the ``DAKB`` arguments that the caller set."""
    neck = config.get("neck") or {"type": None}
    is_supported = (
        config["type"] in ("FineGrainedClassifier", "ImageClassifier")
        and config["backbone"]["type"] == "TimmFeatures"
        and isinstance(neck, dict)
        and neck["type"] in _NECKS
        and config["head"]["type"] == "KernelBilinearHead"
    )
    if not is_supported:
        raise UserError(
            "checkpoint_path holds a model with modules that timm's DAKB lacks: "
            "use mmpretrain.get_model or dakb_mm.Predictor"
        )
    # The standardised classifier loads a plain one too.
    excluded = {*NON_OUTPUT_ARGUMENTS, "type", "standardize"}
    backbone, neck_settings, head = (
        {key: value for key, value in section.items() if key not in excluded}
        for section in (config["backbone"], neck, config["head"])
    )
    stored = dict(backbone)
    stored["backbone"] = stored.pop("model_name")
    stored["num_classes"] = config["head"]["num_classes"]
    stored["neck"] = neck_settings | {"type": neck["type"]}
    stored["head"] = head
    for key, value in arguments.items():
        if isinstance(value, dict):
            stored[key] = (stored.get(key) or {}) | value
        elif value is not None and key != "checkpoint_path":
            stored[key] = value
    return stored


def _build_backbone_kwargs(name: str, backbone: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Split ``create_model``'s arguments between ``TimmFeatures`` and its ``timm_options``."""
    kwargs = {key: value for key, value in kwargs.items() if value is not None}
    overlay = dict(kwargs.pop("pretrained_cfg_overlay", {}))
    weight_file = overlay.pop("file", None)
    if weight_file:
        kwargs["checkpoint_path"] = weight_file
    overlay.pop("num_classes", None)  # It describes the file's classifier, which is not loaded.
    if overlay or "pretrained_cfg" in kwargs:
        raise ValueError(f"{name} takes no pretrained_cfg, and of an overlay only 'file'")
    if not kwargs.get("drop_path_rate"):
        kwargs.pop("drop_path_rate", None)
    elif backbone.startswith("vgg"):
        raise ValueError("drop_path_rate has no meaning for VGG, which has no residual paths")
    parameters = inspect.signature(TimmFeatures).parameters
    backbone_kwargs = {key: kwargs.pop(key) for key in parameters if key in kwargs}
    backbone_kwargs["timm_options"] = kwargs | backbone_kwargs.get("timm_options", {})
    return backbone_kwargs


def _create_model(
    name: str, pretrained: bool, features_only: bool = False, **kwargs: Any
) -> nn.Module:
    if name in _VARIANTS and "backbone" in kwargs:
        raise UserError(f"{name} has a fixed backbone: give backbone with the name 'dakb'")
    kwargs = _VARIANTS.get(name, {}) | kwargs
    if not features_only:
        return DAKB(name, pretrained, **kwargs)
    # DAKB adds layers only after the backbone's last stage.
    kwargs.pop("class_attention", None)
    backbone = kwargs.pop("backbone", _DEFAULT_BACKBONE)
    return timm.create_model(backbone, pretrained, features_only=True, **kwargs)


@register_model
def dakb(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _create_model("dakb", pretrained, **kwargs)


@register_model
def dakb_vgg16(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _create_model("dakb_vgg16", pretrained, **kwargs)


@register_model
def dakb_resnet18(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _create_model("dakb_resnet18", pretrained, **kwargs)


@register_model
def dakb_resnet50(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _create_model("dakb_resnet50", pretrained, **kwargs)


@register_model
def dakb_convnext_tiny(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _create_model("dakb_convnext_tiny", pretrained, **kwargs)


@register_model
def dakb_dinov2_base(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _create_model("dakb_dinov2_base", pretrained, **kwargs)


@register_model
def dakb_dinov2_small(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _create_model("dakb_dinov2_small", pretrained, **kwargs)
