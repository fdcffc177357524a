"""A classifier on the concatenated descriptors of several backbones."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from mmengine.model import ModuleDict
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from ...ops.pooling import normalize_l2
from ...ops.precision import promote_to_float32
from ...utils.errors import UserError
from ..heads.base_heads import DescriptorHead
from ..utils.feature_maps import FeatureMaps
from ..utils.linear import NamedLinear
from .fine_grained import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    FineGrainedClassifier,
    build_with_in_channels,
    create_dummy_maps,
    get_input_statistics,
    run_in_eval_mode,
)

_BRANCH_KEYS = {"backbone", "neck", "head"}


def _split_by_branch(
    maps: FeatureMaps, map_counts: dict[str, int]
) -> Iterator[tuple[str, FeatureMaps]]:
    """Split the maps of all branches, which are passed as one flat tuple like any backbone's."""
    remaining = iter(maps)
    return ((name, tuple(itertools.islice(remaining, count))) for name, count in map_counts.items())


class _Backbones(ModuleDict):
    """Runs every backbone on ImageNet-normalised images, converted to its mean and std."""

    @property
    def frozen(self) -> bool:
        return all(getattr(backbone, "frozen", False) for backbone in self.values())

    def forward(self, images: Tensor) -> FeatureMaps:
        maps: list[Tensor] = []
        for backbone in self.values():
            maps.extend(backbone(_convert_normalization(images, backbone)))
        return tuple(maps)

    def describe(self) -> str:
        return " and ".join(self)


def _convert_normalization(images: Tensor, backbone: nn.Module) -> Tensor:
    statistics = images.new_tensor([IMAGENET_MEAN, IMAGENET_STD, *get_input_statistics(backbone)])
    mean, std, backbone_mean, backbone_std = statistics[..., None, None]
    return (images * std + (mean - backbone_mean)) / backbone_std


class _Necks(ModuleDict):
    """Runs each branch's neck on that branch's maps.

    Attributes:
        map_counts: The number of input maps of each branch.
    """

    def __init__(self) -> None:
        super().__init__()
        self.map_counts: dict[str, int] = {}

    def forward(self, maps: FeatureMaps) -> FeatureMaps:
        outputs: list[Tensor] = []
        for name, branch_maps in _split_by_branch(maps, self.map_counts):
            outputs.extend(self[name](branch_maps))
        return tuple(outputs)

    def heat_maps(self, maps: FeatureMaps) -> dict[str, Tensor]:
        heat_maps = {}
        for name, branch_maps in _split_by_branch(maps, self.map_counts):
            if hasattr(self[name], "heat_maps"):
                suffix = f", {name}" if len(self) > 1 else ""
                for caption, heat_map in self[name].heat_maps(branch_maps).items():
                    heat_maps[caption + suffix] = heat_map
        return heat_maps


class _JoinedHead(DescriptorHead):
    """Concatenates the branches' descriptors, each scaled to the same norm.

    Args:
        poolings: The pooling head of each branch that has one. Their classifiers are removed.
        dummy_feats: An example of each branch's neck output.
        reads_names: The branch whose image embedding is used for the zero-shot prior, if any.
        num_classes, standardize, **kwargs: As for ``PoolingHead``.

    Attributes:
        part_widths: The length of each branch's descriptor.
        pooled_maps: The indices, in the head's input, of the maps that it pools.
    """

    def __init__(
        self,
        poolings: dict[str, Any],
        dummy_feats: dict[str, FeatureMaps],
        reads_names: str | None,
        num_classes: int,
        standardize: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, **kwargs)
        self.reads_names = reads_names
        self.map_counts = {name: len(maps) for name, maps in dummy_feats.items()}
        self.pooled_maps = [end - 1 for end in itertools.accumulate(self.map_counts.values())]
        self.part_widths = [
            poolings[name].fc.in_features if name in poolings else maps[-1].shape[1]
            for name, maps in dummy_feats.items()
        ]
        for pooling in poolings.values():
            del pooling.fc
        self.poolings = ModuleDict(poolings)
        embedding_size = dummy_feats[reads_names][0].shape[1] if reads_names else 0
        self.fc = NamedLinear(sum(self.part_widths), embedding_size, num_classes, standardize)

    def pre_logits(self, feats: FeatureMaps) -> Tensor:
        """Return ``(B, D)``: the descriptors in branch order, then any zero-shot embedding."""
        feats_by_branch = dict(_split_by_branch(feats, self.map_counts))
        descriptors = [
            self.poolings[name].pre_logits(maps) if name in self.poolings else maps[-1]
            for name, maps in feats_by_branch.items()
        ]
        if self.reads_names:
            descriptors.append(feats_by_branch[self.reads_names][0])
        normalized = [normalize_l2(promote_to_float32(vector).flatten(1)) for vector in descriptors]
        return torch.cat(normalized, dim=1) * len(descriptors) ** -0.5

    def describe(self) -> str:
        return f"the head joins descriptors of {' and '.join(map(str, self.part_widths))} values"


@MODELS.register_module()
class JoinedClassifier(FineGrainedClassifier):
    """Classifier on the concatenated descriptors of several backbones, each pooled separately.

    Args:
        branches: For each name, a dict with a ``backbone``, and optionally a ``neck`` and a
            pooling ``head``. A branch with no head must output a vector. None removes a branch.
        head: ``num_classes``, and optionally ``standardize``, ``loss``, ``topk`` and ``cal_acc``,
            as for ``PoolingHead``.
        train_cfg, data_preprocessor, init_cfg: As for ``ImageClassifier``.
    """

    def __init__(
        self,
        branches: dict[str, dict | None],
        head: dict,
        train_cfg: dict | None = None,
        data_preprocessor: dict | None = None,
        init_cfg: dict | None = None,
    ) -> None:
        backbones = _Backbones()
        necks = _Necks()
        poolings = {}
        dummy_feats = {}
        zero_shot_branch = None
        # Sort by name, since a dumped config does not preserve the order of its keys.
        for name in sorted(branches):
            branch = branches[name]
            if not branch:
                continue
            if "backbone" not in branch or not branch.keys() <= _BRANCH_KEYS:
                raise UserError(f"model.branches.{name} takes a backbone, a neck and a head")
            backbones[name] = MODELS.build(branch["backbone"])
            maps = create_dummy_maps(backbones[name])
            neck = branch.get("neck")
            necks[name] = build_with_in_channels(neck, "neck", maps) if neck else nn.Identity()
            necks.map_counts[name] = len(maps)
            dummy_feats[name] = run_in_eval_mode(necks[name], maps)
            if branch.get("head"):
                pooling_config = {**branch["head"], "num_classes": 1}
                poolings[name] = build_with_in_channels(pooling_config, "head", dummy_feats[name])
            elif dummy_feats[name][-1].ndim != 2:
                raise UserError(f"model.branches.{name} ends in a map: give it a head to pool it")
            if getattr(backbones[name], "reads_names", False):
                zero_shot_branch = name
        if not backbones:
            raise UserError("model.branches is empty: give it a backbone")
        joined_head = _JoinedHead(poolings, dummy_feats, zero_shot_branch, **head)
        self._init_from_modules(
            backbones, necks, joined_head, train_cfg, data_preprocessor, init_cfg
        )
