"""Migrates checkpoints of format 2, and the model directories of that release."""

from collections import Counter
from typing import Any

import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor

from ...models import RefinementClassifier
from ...ops import RoiRefinement
from ...ops.precision import disable_autocast
from ...ops.roi_refinement import zoom_to_boxes
from ..schema import TRAINING_STATE_FIELDS

# An argument added since then, with the value that keeps the behaviour of that time.
LATER_ARGUMENTS: dict[str, dict[str, Any]] = {
    "TimmFeatures": {"attention_pool": False, "int8": False, "timm_config": None, "init_cfg": None},
    "KernelBilinearHead": {"fit_reduction": True},
    "FineGrainedClassifier": {"pretrained": None},
    "RefinementClassifier": {"pretrained": None},
}


def migrate_record(stored: dict[str, Any]) -> dict[str, Any]:
    """Convert the flat ``meta['dakb_mm']`` of format 2 to the stored data of the current format."""
    indices = stored["labels"]
    classes = stored["classes"] or list(map(str, range(max(indices, default=0) + 1)))
    labels = [classes[index] if index >= 0 else None for index in indices]
    images = {
        "trained": _build_image_rows(stored["trained_on"] or [], stored["files"], labels),
        "validated": _build_image_rows(stored["validated_on"], stored["validation_files"], []),
        "inherited": _build_image_rows(stored["inherited"], [], []),
        "root": stored["root"],
        "is_complete": stored["trained_on"] is not None,
    }
    counts = Counter(labels)
    cross_validation = stored.get("trust") or {}
    return {
        **_migrate_common_keys(stored),
        "recipe": stored["recipe"],
        "photos": images,
        "class_sizes": [counts[name] for name in stored["classes"]] if labels else [],
        "trust": cross_validation,
        "gallery": cross_validation.get("gallery", stored.get("gallery")),
    }


def migrate_directory_config(config: dict[str, Any]) -> tuple[dict, dict, bool]:
    """Convert the ``config.json`` of directory format 1.

    Returns:
        The current ``config.json``, the image lists, which that format did not record, and whether
        the directory has a file of evaluation tensors.
    """
    dataset = {"type": config["dataset"], "split": "test", **config["preprocessing"]}
    migrated = {
        **_migrate_common_keys(config),
        "recipe": {"test_dataloader": {"dataset": dataset}},
        "class_sizes": config["class_sizes"],
    }
    images = {"trained": [], "validated": [], "inherited": [], "root": ""}
    return migrated, images, config["has_trust"]


def _migrate_common_keys(stored: dict[str, Any]) -> dict[str, Any]:
    return {
        "classes": stored["classes"],
        "calibration": stored["calibration"],
        "scores": stored["scores"],
        "model": insert_defaults(stored["model"], LATER_ARGUMENTS),
        "progress": {key: stored[key] for key in TRAINING_STATE_FIELDS if key in stored},
    }


def _build_image_rows(identities: list, paths: list[str], labels: list[str | None]) -> list[list]:
    rows = []
    for index, identity in enumerate(identities):
        path = paths[index] if index < len(paths) else ""
        label = labels[index] if index < len(labels) else None
        rows.append([path, label, "", list(identity)])
    return rows


def insert_defaults(config: Any, defaults_by_type: dict[str, dict[str, Any]]) -> Any:
    """Return a copy of ``config`` in which each module has the defaults listed for its type."""
    if isinstance(config, list):
        return [insert_defaults(item, defaults_by_type) for item in config]
    if not isinstance(config, dict):
        return config
    defaults = defaults_by_type.get(str(config.get("type")).removeprefix("mmpretrain."), {})
    return defaults | {key: insert_defaults(config[key], defaults_by_type) for key in config}


@MODELS.register_module()
class StoredFeatureZoom(RefinementClassifier):
    """Reproduces the predictions of a stored model that has the removed ``zoom='features'``.

    Its refinement pass crops the backbone's first feature map, and reruns only the later stages.
    """

    def _extract_refined_maps(
        self, first_maps: tuple[Tensor, ...], refinement: RoiRefinement
    ) -> tuple[Tensor, ...]:
        features = first_maps[0]
        net = self.backbone.net
        height, width = features.shape[2:]
        x_scale = width / refinement.erased.size(3)
        y_scale = height / refinement.erased.size(2)
        keep_mask = 1 - F.adaptive_avg_pool2d(refinement.erased.to(features.dtype), (height, width))
        with disable_autocast(features):
            boxes = refinement.box * refinement.box.new_tensor([x_scale, y_scale, x_scale, y_scale])
            features = zoom_to_boxes(features * keep_mask, boxes)
        maps: list[Tensor] = []
        for name, layer in net.items():
            features = layer(features) if maps else features
            if name in net.return_layers:
                maps.append(features)
        return tuple(maps)
