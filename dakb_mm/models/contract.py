"""Declares what the rest of the package needs of a model, as protocols.

``Classifier`` is what every MMPretrain ``ImageClassifier`` has. Each other protocol is optional,
and the functions here supply the default for a module without it. A stock classifier, and modules
from other packages, therefore work wherever ours do.

| On | Member | Meaning |
|---|---|---|
| a classifier | ``extract_passes(images)`` | the head's input in each pass |
| a classifier | ``backbone_maps(images)`` | its maps, in ``frozen_dtype`` if frozen |
| a head | ``pre_logits(feats)`` and ``fc`` | the embedding and its linear classifier |
| a neck | ``heat_maps(feats)`` | captions and ``(B, h, w)`` maps, for explanations |
| a head | ``part_widths``, ``pooled_maps`` | the embeddings it joins, and the maps it pools |
| a head | ``is_multi_label`` | whether each logit gets a sigmoid, and not a softmax |
| any module | ``complete(arguments)``, a class method | adds what it would otherwise look up |
| any module | ``settings(arguments)``, a class method | the arguments that determine its output |
| any module | ``prepare_export()`` | switches to operations that ONNX has |
| any module | ``expect_checkpoint()`` | skips fetching weights that are about to be replaced |
| any module | ``describe()`` | a clause for the log |
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from mmengine.registry import DefaultScope
from mmpretrain.models import ImageClassifier, LoRAModel, MultiLabelClsHead
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from ..ops.int8 import has_fast_cpu_int8
from ..utils.devices import format_dtype, get_frozen_dtype
from ..utils.errors import UserError
from .utils.feature_maps import FeatureMaps


class Classifier(Protocol):
    """The members of MMPretrain's ``ImageClassifier`` that this package uses."""

    backbone: Any
    head: Any
    data_preprocessor: Any
    training: bool

    def __call__(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Any: ...
    def extract_feat(self, inputs: Tensor) -> Any: ...
    def test_step(self, data: Any) -> list: ...
    def parse_losses(self, losses: dict) -> tuple[Tensor, dict[str, Tensor]]: ...
    def modules(self) -> Iterator[nn.Module]: ...
    def parameters(self) -> Iterator[nn.Parameter]: ...
    def state_dict(self) -> dict[str, Tensor]: ...
    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> Any: ...
    def to(self, device: torch.device) -> "Classifier": ...
    def train(self, mode: bool = True) -> "Classifier": ...
    def eval(self) -> "Classifier": ...


@runtime_checkable
class HasPasses(Protocol):
    """A classifier that may run its network on an image several times."""

    def extract_passes(self, inputs: Tensor) -> list[FeatureMaps]: ...


@runtime_checkable
class HasBackboneMaps(Protocol):
    """A classifier that selects the precision of its backbone."""

    def backbone_maps(self, images: Tensor) -> FeatureMaps: ...


@runtime_checkable
class DeclaresSinglePass(Protocol):
    """A classifier that states whether the backbone's maps alone determine its output."""

    runs_on_maps: bool


@runtime_checkable
class HasPreprocessorConfig(Protocol):
    """A classifier that derives its data preprocessor's config from its backbone."""

    preprocessor_config: dict


@runtime_checkable
class HasFrozenDtype(Protocol):
    """A classifier that can run its backbone in a 16-bit type while that is not training."""

    frozen_dtype: torch.dtype | None


@runtime_checkable
class SupportsInt8(Protocol):
    """A backbone that runs in int8 while ``runs_in_int8`` is set, which ``int8`` allows."""

    int8: bool
    runs_in_int8: bool


@runtime_checkable
class HasHeatMaps(Protocol):
    """A neck that can show its attention."""

    def heat_maps(self, feats: FeatureMaps) -> dict[str, Tensor]: ...


@runtime_checkable
class JoinsEmbeddings(Protocol):
    """A head whose embedding is a concatenation, with parts of these widths."""

    part_widths: Sequence[int]


@runtime_checkable
class PoolsSeveralMaps(Protocol):
    """A head that pools the maps at these indices of its input, and not only the last."""

    pooled_maps: Sequence[int]


@runtime_checkable
class UsesTextEmbeddings(Protocol):
    """A head whose embedding ends in a vector to compare with the class names' text embeddings."""

    reads_names: str | None


@runtime_checkable
class CompletesArguments(Protocol):
    """A module class that adds looked-up values to its stored config."""

    def complete(self, arguments: dict[str, Any]) -> dict[str, Any]: ...


@runtime_checkable
class SelectsSettings(Protocol):
    """A module class that selects the arguments that determine its output."""

    def settings(self, arguments: dict[str, Any]) -> dict[str, Any]: ...


@runtime_checkable
class PreparesExport(Protocol):
    """A module that must switch operations before ONNX export."""

    def prepare_export(self) -> None: ...


@runtime_checkable
class ExpectsCheckpoint(Protocol):
    """A module that can skip fetching pretrained weights."""

    def expect_checkpoint(self) -> None: ...


def find_modules(model: Classifier, protocol: Any) -> list[Any]:
    """Return the modules of ``model``, itself included, that implement a runtime protocol."""
    return [module for module in model.modules() if isinstance(module, protocol)]


def build_model(config: dict) -> Classifier:
    """Build a model in MMPretrain's scope, with a state dict that holds all of its weights."""
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        model = MODELS.build(config)
    restore_full_state_dict(model)
    return model


def restore_full_state_dict(model: Classifier) -> None:
    """Remove the hooks by which MMPretrain's ``LoRAModel`` saves and loads only its adapters."""
    for module in find_modules(model, LoRAModel):
        module._state_dict_hooks.clear()
        module._load_state_dict_post_hooks.clear()


def extract_backbone_maps(model: Classifier, images: Tensor) -> FeatureMaps:
    """Return the backbone's ``(B, C, h, w)`` maps for normalised ``(B, 3, H, W)`` images."""
    if isinstance(model, HasBackboneMaps):
        return model.backbone_maps(images)
    return model.backbone(images)


def get_neck(model: Classifier) -> nn.Module | None:
    """Return the neck. ``ImageClassifier`` may lack the attribute."""
    return getattr(model, "neck", None)


def list_necks(model: Classifier) -> list[nn.Module]:
    """Return the necks in the order in which they run. A config's list becomes a ``Sequential``."""
    neck = get_neck(model)
    if isinstance(neck, nn.Sequential):
        return list(neck)
    return [] if neck is None else [neck]


def apply_neck(model: Classifier, maps: FeatureMaps) -> FeatureMaps:
    """Return the head's input for the backbone's maps."""
    neck = get_neck(model)
    return maps if neck is None else neck(maps)


def is_single_pass(model: Classifier) -> bool:
    """Return whether the backbone's maps alone determine the output, with no refinement pass."""
    if isinstance(model, DeclaresSinglePass):
        return model.runs_on_maps
    return type(model).extract_feat is ImageClassifier.extract_feat


def extract_pass_embeddings(model: Classifier, images: Tensor) -> Tensor:
    """Return the ``(B, passes, D)`` input of ``head.fc`` for normalised ``(B, 3, H, W)`` images."""
    if isinstance(model, HasPasses):
        passes = model.extract_passes(images)
    else:
        passes = [model.extract_feat(images)]
    return torch.stack([model.head.pre_logits(feats) for feats in passes], dim=1)


def get_part_widths(model: Classifier) -> Sequence[int]:
    """Return the widths of the embeddings that the head concatenates, or ``()`` if it has one."""
    return model.head.part_widths if isinstance(model.head, JoinsEmbeddings) else ()


def supports_zero_shot(model: Classifier) -> bool:
    """Return whether the embedding can be compared with the text embeddings of class names."""
    return isinstance(model.head, UsesTextEmbeddings) and bool(model.head.reads_names)


def is_multi_label(model: Classifier) -> bool:
    """Return whether each class has a probability of its own, the sigmoid of its logit."""
    head = getattr(model, "head", None)
    return isinstance(head, MultiLabelClsHead) or getattr(head, "is_multi_label", False)


def require_single_label(model: Classifier, feature: str, advice: str) -> None:
    """Raise ``UserError`` if ``model`` is multi-label, which ``feature`` does not support."""
    if is_multi_label(model):
        raise UserError(
            f"{feature} needs one label for each image, and this model is multi-label: {advice}"
        )


def get_linear_classifier(model: Classifier) -> nn.Module | None:
    """Return ``model.head.fc``, or None if the model has no such module."""
    classifier = getattr(getattr(model, "head", None), "fc", None)
    return classifier if isinstance(classifier, nn.Module) else None


def copy_linear_classifier(model: Classifier) -> nn.Module:
    """Return a copy of ``model.head.fc`` for cached embeddings: on the CPU, with no gradient."""
    return copy.deepcopy(model.head.fc).cpu().eval().requires_grad_(False)


def set_frozen_precision(model: Classifier, dtype: torch.dtype | None, int8: bool = False) -> None:
    """Set the precision of frozen passes. A stock classifier stays in float32.

    Args:
        model: The classifier.
        dtype: A 16-bit type, or None for float32.
        int8: Run the backbones that allow it in int8.
    """
    for module in find_modules(model, HasFrozenDtype):
        module.frozen_dtype = dtype
    for module in find_modules(model, SupportsInt8):
        module.runs_in_int8 = int8 and module.int8


def choose_precision(model: Classifier, device: torch.device, precision: str = "auto") -> None:
    """Run frozen passes in the fastest precision of ``device``, or with ``'full'`` in float32."""
    int8 = precision != "full" and device.type == "cpu" and has_fast_cpu_int8()
    set_frozen_precision(model, get_frozen_dtype(device, precision), int8)


def get_frozen_precision(model: Classifier) -> str:
    """Return the name of the precision of frozen passes, such as ``'int8'`` or ``'bfloat16'``."""
    if any(module.runs_in_int8 for module in find_modules(model, SupportsInt8)):
        return "int8"
    classifiers = find_modules(model, HasFrozenDtype)
    return format_dtype(classifiers[0].frozen_dtype if classifiers else None)
