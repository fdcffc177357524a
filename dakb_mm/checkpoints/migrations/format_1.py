"""Migrates checkpoints of format 1, and those that a stock runner wrote.

They hold their config as text, without the defaults of our classes. No other code knows of them.
"""

import json
import re
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import DATASETS, MODELS, TRANSFORMS

from ...images import ImageIdentity, ImageRecord
from ...models.config import resolve_defaults
from ...utils.registry import get_serializable_defaults, is_dakb_class
from ..metadata import (
    TRAINING_CONFIG_KEYS,
    EvaluationResult,
    ModelMetadata,
    ModelRecord,
    TrainingImages,
    TrainingState,
    get_dataset_config,
)
from ..schema import META_KEY, decode_calibration
from ..stored_config import parse_config_values
from .format_2 import LATER_ARGUMENTS, insert_defaults

# The defaults as format 1 had them. An argument that format 2 added is listed with the value that
# keeps the behaviour of that time. Never change a value here.
_POOLING = {"reduced_channels": "auto", "standardize": False}
_MODEL_DEFAULTS: dict[str, dict[str, Any]] = {
    "RefinementClassifier": {
        "refine": True,
        "anchor_sides": (64, 128, 256),
        "rois_per_level": (5, 3, 1),
        "nms_iou": 0.05,
        "suppression": 2.0,
        "erase_chance": None,
        "regions_from": "neck",
    },
    "TimmFeatures": {
        "out_indices": None,
        "last_stride": 2,
        "timm_options": None,
        "frozen": False,
        "class_token": False,
        "class_attention": False,
    },
    "DualAttention": {"reduction": 2, "channel": True, "spatial": True},
    "AttentionPyramid": {
        "out_channels": 256,
        "bottom_up": True,
        "reduction": 16,
        "shortcut": False,
    },
    "KernelBilinearHead": {
        "kernel": "sigmoid",
        "theta": 1.0,
        "gamma": -0.01,
        "alpha": 0.5,
        "normalize": "channel",
        "solver": "auto",
        "eps": 1e-3,
        "degree": 2,
        "first_order": 0.0,
        **_POOLING,
    },
    "AttentionLSTMHead": {
        "hidden_channels": 256,
        "lstm": True,
        "gate": True,
        "batch_norm": False,
        "shortcut": False,
    },
    "BilinearHead": {"method": "bcnn", **_POOLING},
    "CompactBilinearHead": {"sketch": "tensor_sketch", "sketch_size": 8192, **_POOLING},
    "KernelPoolingHead": {"order": 4, "sketch_size": 4096, **_POOLING},
}
_DATA = {"holdout": 0.0, "holdout_seed": 0, "decoding": "full"}
_DATA_DEFAULTS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("CUB200", "Cars196", "Aircraft100", "SyntheticBeetles"), _DATA),
    "OwnImages": {**_DATA, "holdout": 0.2},
    "ShiftedCenterCrop": {"sideways": 5, "vertical": 3},
}
# The input statistics of timm 1.0.32, for the models that did not have ImageNet's.
_STATISTICS = Path(__file__).with_name("format_1_statistics.json")
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_RECORDED_DEFAULTS = "dakb_mm_defaults"


class RecordDefaultsHook(Hook):
    """Adds the current defaults of our modules to the checkpoints of a stock runner.

    Args:
        config_text: The config. Only the modules that it names are recorded.
    """

    def __init__(self, config_text: str) -> None:
        self.defaults = {
            name: get_serializable_defaults(cls)
            for registry in (MODELS, DATASETS, TRANSFORMS)
            for name, cls in registry.module_dict.items()
            if is_dakb_class(cls) and f"{name}'" in config_text
        }

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint["meta"][_RECORDED_DEFAULTS] = self.defaults


def migrate_checkpoint(content: dict, directory: Path | None) -> ModelRecord | None:
    """Build the record of a format 1 checkpoint.

    Args:
        content: mmengine's checkpoint dict.
        directory: The checkpoint's directory, which may hold its ``split.json``.

    Returns:
        The record, or None if the checkpoint holds no config.
    """
    meta = content.get("meta") or {}
    if not isinstance(meta.get("cfg"), str):
        return None
    config = parse_config_values(meta["cfg"], ("model", "data_preprocessor", *TRAINING_CONFIG_KEYS))
    defaults = _MODEL_DEFAULTS | _DATA_DEFAULTS | meta.get(_RECORDED_DEFAULTS, {})
    model_config = insert_defaults(config.get("model") or {}, defaults)
    model_config = insert_defaults(model_config, LATER_ARGUMENTS)
    if model_config and config.get("data_preprocessor"):
        model_config.setdefault("data_preprocessor", config["data_preprocessor"])
    training_config = {
        key: insert_defaults(config.get(key), defaults) for key in TRAINING_CONFIG_KEYS
    }

    dataset_meta = meta.get("dataset_meta") or {}
    images = TrainingImages()
    if "training_digests" in dataset_meta:
        digests = dataset_meta["training_digests"].split()
        records = [ImageRecord("", recorded=ImageIdentity(digest)) for digest in digests]
        images = TrainingImages(records, is_complete=True)
    has_holdout = (get_dataset_config(training_config, "val") or {}).get("holdout")
    if directory and META_KEY in meta and has_holdout:
        images = _add_split_paths(images, directory / "split.json")

    metadata = ModelMetadata(
        model_config=resolve_defaults(_insert_input_statistics(model_config)),
        training_config=training_config,
        classes=tuple(map(str, dataset_meta.get("classes") or ())),
        images=images,
    )
    calibration = decode_calibration(meta.get(META_KEY, {}).get("calibration"))
    return ModelRecord(metadata, _read_training_state(content), EvaluationResult(calibration))


def _read_training_state(content: dict) -> TrainingState:
    meta = content["meta"]
    runtime_info = content.get("message_hub", {}).get("runtime_info", {})
    is_by_epoch = runtime_info.get("max_epochs") and meta.get("epoch")
    completed_steps = meta.get("epoch" if is_by_epoch else "iter", 0)
    planned_steps = runtime_info.get("max_epochs" if is_by_epoch else "max_iters", completed_steps)
    stored = meta.get(META_KEY, {})
    return TrainingState(
        completed_steps=completed_steps,
        planned_steps=planned_steps,
        step_unit="epoch" if is_by_epoch else "iteration",
        is_finished=completed_steps >= planned_steps,
        stage=stored.get("stage", 2),
        top1_by_epoch=stored.get("top1_by_epoch", {}),
        training_seconds=stored.get("training_seconds", 0.0),
    )


def remove_obsolete_cache(directory: Path) -> None:
    """Delete the gigabytes of cached features that a format 1 run left if it stopped in stage 1."""
    for path in directory.glob("*.f32"):
        if re.fullmatch(r"(train|val)-[0-9a-f]{24}-\d+-of-\d+", path.stem):
            path.unlink(missing_ok=True)


def _insert_input_statistics(model_config: dict) -> dict:
    if model_config.get("type") not in ("FineGrainedClassifier", "RefinementClassifier"):
        return model_config
    if model_config["backbone"].get("type") != "TimmFeatures":
        return model_config
    groups = json.loads(_STATISTICS.read_text(encoding="utf-8"))
    group_by_model = {name: group for group in groups for name in group["models"]}
    name = model_config["backbone"].get("model_name", "")
    statistics = group_by_model.get(name) or group_by_model.get(name.partition(".")[0]) or _IMAGENET
    preprocessor: dict = {key: [255 * value for value in statistics[key]] for key in _IMAGENET}
    preprocessor["to_rgb"] = True
    preprocessor.update(model_config.get("data_preprocessor") or {})
    return {**model_config, "data_preprocessor": preprocessor}


def _add_split_paths(images: TrainingImages, split_path: Path) -> TrainingImages:
    """Add the paths of a hold-out. Format 1 stored file digests, which editing a tag changes."""
    try:
        split = json.loads(split_path.read_text(encoding="utf-8"))
        root = split["root"]
        train = [ImageRecord(str(Path(root, path))) for path in split["train"]]
        val = [ImageRecord(str(Path(root, path))) for path in split["val"]]
    except (OSError, ValueError, KeyError, TypeError):
        return images  # The checkpoint may have been copied without this file.
    return TrainingImages(train, val, images.train, root, is_complete=True)
