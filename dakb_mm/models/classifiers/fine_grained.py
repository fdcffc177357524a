"""An ``ImageClassifier`` that configures its other modules to match its backbone."""

import inspect
import itertools
import logging
from typing import Any

import torch
from mmengine.logging import print_log
from mmengine.model import Sequential
from mmpretrain.models import ImageClassifier
from mmpretrain.registry import MODELS
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ...utils.errors import require_choice
from ..backbones import TimmFeatures
from ..contract import apply_neck, list_necks
from ..utils.feature_maps import FeatureMaps, require_channels

_PROBE_SIZE = 224
IMAGENET_MEAN = [255 * value for value in IMAGENET_DEFAULT_MEAN]
IMAGENET_STD = [255 * value for value in IMAGENET_DEFAULT_STD]


@MODELS.register_module()
class FineGrainedClassifier(ImageClassifier):
    """Image classifier that configures its other modules to match its backbone.

    It fills in each neck's and the head's ``in_channels``, and the data preprocessor's ``mean``,
    ``std`` and ``num_classes``. Values that the config gives are kept.

    Args:
        backbone, head, train_cfg, data_preprocessor, init_cfg: As for ``ImageClassifier``.
        neck: One neck, or a list of necks to run in order.
        pretrained: A checkpoint of the whole model, which replaces ``init_cfg``.

    Attributes:
        frozen_dtype: The autocast dtype of the backbone while it needs no gradient, or None.
        preprocessor_config: The data preprocessor's config, as filled in.
    """

    frozen_dtype: torch.dtype | None = None

    def __init__(
        self,
        backbone: dict,
        head: dict,
        neck: dict | list[dict] | None = None,
        train_cfg: dict | None = None,
        data_preprocessor: dict | None = None,
        init_cfg: dict | None = None,
        pretrained: str | None = None,
    ) -> None:
        if pretrained is not None:
            init_cfg = {"type": "Pretrained", "checkpoint": pretrained}
        backbone_module = MODELS.build(backbone)
        maps = create_dummy_maps(backbone_module)
        neck_module = None
        if neck is not None:
            neck_module = build_with_in_channels(neck, "neck", maps)
            maps = run_in_eval_mode(neck_module, maps)
        head_module = build_with_in_channels(head, "head", maps)
        self._init_from_modules(
            backbone_module, neck_module, head_module, train_cfg, data_preprocessor, init_cfg
        )

    def _init_from_modules(
        self,
        backbone: nn.Module,
        neck: nn.Module | None,
        head: nn.Module,
        train_cfg: dict | None,
        data_preprocessor: dict | None,
        init_cfg: dict | None,
    ) -> None:
        """Initialise ``ImageClassifier`` with built modules and a matching data preprocessor."""
        mean, std = get_input_statistics(backbone)
        preprocessor = {
            "mean": mean,
            "std": std,
            "to_rgb": True,
            "num_classes": getattr(head, "num_classes", None),
            **(data_preprocessor or {}),
        }
        # ImageClassifier adds keys to the dict that it receives.
        preprocessor_config = dict(preprocessor)
        super().__init__(
            backbone,
            neck,
            head,
            train_cfg=train_cfg,
            data_preprocessor=preprocessor,
            init_cfg=init_cfg,
        )
        self.preprocessor_config = preprocessor_config
        self._log_architecture(preprocessor)

    @classmethod
    def settings(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        # This class computes the same function as ImageClassifier. A subclass may not.
        return {} if cls is FineGrainedClassifier else arguments

    @property
    def runs_on_maps(self) -> bool:
        """Whether the backbone's feature maps alone determine the output."""
        return type(self).extract_feat is FineGrainedClassifier.extract_feat

    def prepare_export(self) -> None:
        self.frozen_dtype = None

    def backbone_maps(self, images: Tensor) -> FeatureMaps:
        """Map ``(B, 3, H, W)`` images to feature maps, computed in ``frozen_dtype`` if frozen."""
        needs_gradient = torch.is_grad_enabled() and not getattr(self.backbone, "frozen", False)
        if needs_gradient or self.frozen_dtype is None:
            return self.backbone(images)
        with torch.autocast(images.device.type, self.frozen_dtype):
            maps = self.backbone(images)
        return tree_map_only(Tensor, Tensor.float, maps)

    def extract_feat(self, inputs: Tensor, stage: str = "neck") -> Any:
        """Return the output of ``stage``: ``'backbone'``, ``'neck'`` or ``'pre_logits'``."""
        require_choice("stage", stage, ("backbone", "neck", "pre_logits"))
        maps = self.backbone_maps(inputs)
        if stage == "backbone":
            return maps
        feats = apply_neck(self, maps)
        return feats if stage == "neck" else self.head.pre_logits(feats)

    def _log_architecture(self, preprocessor: dict) -> None:
        backbone_description = type(self.backbone).__name__
        if hasattr(self.backbone, "describe"):
            backbone_description = self.backbone.describe()
        clauses = [f"The backbone is {backbone_description}"]
        if hasattr(self.head, "describe"):
            clauses.append(self.head.describe())
        for module, next_module in itertools.pairwise([*list_necks(self), self.head]):
            only_scales_channels = getattr(module, "only_scales_channels", False)
            if only_scales_channels and getattr(next_module, "ignores_channel_scales", False):
                owner = "head" if next_module is self.head else type(next_module).__name__
                message = (
                    f"Normalising each channel cancels the gate: set {owner}.normalize='global'."
                )
                print_log(message, "current", logging.WARNING)
        if preprocessor["mean"] is not None:
            mean = [round(value, 1) for value in preprocessor["mean"]]
            std = [round(value, 1) for value in preprocessor["std"]]
            clauses.append(f"inputs are normalised by mean {mean} and std {std}")
        print_log("; ".join(clauses) + ".", "current")


def get_input_statistics(backbone: nn.Module) -> tuple[list[float], list[float]]:
    """Return the backbone's RGB mean and std from 0 to 255, or ImageNet's if it has none."""
    return getattr(backbone, "mean", IMAGENET_MEAN), getattr(backbone, "std", IMAGENET_STD)


@torch.no_grad()
def run_in_eval_mode(module: nn.Module, inputs: Tensor | FeatureMaps) -> FeatureMaps:
    """Run a newly built module without updating its batch-norm statistics."""
    module.eval()
    outputs = module(inputs)
    module.train()
    return outputs


def create_dummy_maps(backbone: nn.Module) -> FeatureMaps:
    """Return feature maps with the channel counts of the backbone's output."""
    if isinstance(backbone, TimmFeatures):  # A forward pass would download its weights.
        return backbone.create_dummy_maps()
    return run_in_eval_mode(backbone, torch.zeros(1, 3, _PROBE_SIZE, _PROBE_SIZE))


def build_with_in_channels(
    config: dict | list[dict], config_key: str, maps: FeatureMaps
) -> nn.Module:
    """Build a neck or head, with ``in_channels`` inferred from its input if it takes that.

    Args:
        config: The module's config, or a list of configs for a ``Sequential``.
        config_key: ``'neck'`` or ``'head'``, for error messages.
        maps: An example of the module's input.
    """
    if not isinstance(config, dict):
        modules = []
        for index, item in enumerate(config):
            modules.append(build_with_in_channels(item, f"{config_key}.{index}", maps))
            maps = run_in_eval_mode(modules[-1], maps)
        return Sequential(*modules)
    cls = MODELS.get(config["type"]) if isinstance(config["type"], str) else config["type"]
    if cls is not None and "in_channels" in inspect.signature(cls).parameters:
        channel_counts = [features.shape[1] for features in maps]
        channels = channel_counts if getattr(cls, "takes_all_maps", False) else channel_counts[-1]
        config = {"in_channels": channels, **config}
        if isinstance(config["in_channels"], int):
            require_channels(config_key, config["in_channels"], channels)
    return MODELS.build(config)
