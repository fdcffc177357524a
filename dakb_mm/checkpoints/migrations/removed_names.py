"""Removes obsolete arguments and hooks from stored checkpoints and work dir configs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...models.config import resolve_defaults
from ...models.utils.linear import PLAIN_LINEAR_MIN_LR
from ..metadata import ModelRecord, get_dataset_config
from ..stored_config import parse_config_values

_REMOVED_HOOKS = ("TimeEstimateHook",)
# By the name of the class that took them.
_REMOVED_ARGUMENTS = {
    "TwoStageTrainLoop": ("stage2_on_cpu",),
    "MMDistributedDataParallel": ("device_ids",),
    "RefinementClassifier": ("zoom", "drop_chance"),
    "AttentionLSTMHead": ("level_loss",),
}
_STANDARDIZING_BUFFERS = ("head.fc.gain", "head.fc.centre", "head.fc.steps")
_ZERO_CLASSIFIER = {"type": "Constant", "val": 0, "override": {"name": "fc"}}


def upgrade_checkpoint(record: ModelRecord, content: dict[str, Any]) -> None:
    """Upgrade the configs and the weights of a checkpoint in place, as it is being read."""
    metadata = record.metadata
    schedule = metadata.training_config.get("train_cfg") or {}
    head = metadata.model_config.get("head") or {}
    if schedule.get("stage2_on_cpu") is False:
        schedule["max_epochs"] = record.state.planned_steps
    gain = content.get("state_dict", {}).get("head.fc.gain")
    if _has_implicit_plain_classifier(schedule, head) and gain == 1:
        head["standardize"] = False
        _delete_weights(content, lambda name: name.endswith(_STANDARDIZING_BUFFERS))
    # A config that inherited from one of MMPretrain's used to keep split='val' for testing.
    dataset = get_dataset_config(metadata.training_config, "test") or {}
    if dataset.get("type") == "OwnImages" and dataset.pop("_scope_", None):
        dataset["split"] = "test"
    _drop_level_classifiers(content)
    _remove_obsolete_names([metadata.model_config, metadata.training_config])


def _delete_weights(content: dict[str, Any], is_obsolete: Callable[[str], bool]) -> None:
    for weights in (content["state_dict"], content.get("ema_state_dict", {})):
        for name in list(filter(is_obsolete, weights)):
            del weights[name]


def _drop_level_classifiers(content: dict[str, Any]) -> None:
    """Delete the weights that only ``level_loss`` used. They were the model's last parameters."""
    dropped_count = sum("head.level_fcs." in name for name in content.get("state_dict", {}))
    if not dropped_count:
        return
    _delete_weights(content, lambda name: "head.level_fcs." in name)
    optimizer = content.get("optimizer") or {}
    groups = optimizer.get("param_groups", [])
    kept_count = sum(len(group["params"]) for group in groups) - dropped_count
    if kept_count <= 0:  # Stage 1's optimiser has only the main classifier.
        return
    for group in groups:
        group["params"] = [index for index in group["params"] if index < kept_count]
    optimizer["param_groups"] = [group for group in groups if group["params"]]
    optimizer["state"] = {
        index: state for index, state in optimizer["state"].items() if index < kept_count
    }


def upgrade_run_config(config: Any, read_record: Callable[[], ModelRecord | None]) -> None:
    """Upgrade a work dir's ``config.py`` in place.

    Args:
        config: The loaded config.
        read_record: Reads the work dir's checkpoint. It is called only for an ambiguous config.
    """
    schedule = config.get("train_cfg") or {}
    head = config.get("model", {}).get("head") or {}
    # This option skipped stage 2 on a CPU, and only the checkpoint records whether it applied.
    if schedule.get("stage2_on_cpu") is False:
        record = read_record()
        if record:
            schedule["max_epochs"] = record.state.planned_steps
    if _has_implicit_plain_classifier(schedule, head):
        record = read_record()
        if not (record and record.metadata.model_config["head"].get("standardize")):
            head.update(standardize=False, init_cfg=_ZERO_CLASSIFIER)
    _remove_obsolete_names([config[section] for section in config])


def read_stock_runner_dump(path: Path) -> dict[str, Any] | None:
    """Return ``launcher`` and ``work_dir`` of a config that a stock runner dumped, or else None."""
    values = parse_config_values(path.read_text(encoding="utf-8"), ["launcher", "work_dir"])
    return values if values.get("launcher") else None


def _has_implicit_plain_classifier(schedule: dict, head: dict) -> bool:
    """A high learning rate in stage 1 used to disable the head's standardisation."""
    uses_optimizer = schedule.get("stage1_epochs") and not schedule.get("direct_fit")
    is_high = (schedule.get("stage1_optimizer") or {}).get("lr", 0) >= PLAIN_LINEAR_MIN_LR
    return bool(uses_optimizer and is_high and resolve_defaults(head).get("standardize"))


def _remove_obsolete_names(config: Any) -> None:
    if isinstance(config, dict):
        for argument in _REMOVED_ARGUMENTS.get(_get_type_name(config), ()):
            if config.pop(argument, None) == "features":
                config["type"] = "StoredFeatureZoom"
        for key in [key for key in config if _get_type_name(config[key]) in _REMOVED_HOOKS]:
            del config[key]
        config = list(config.values())
    if isinstance(config, list):
        config[:] = [item for item in config if _get_type_name(item) not in _REMOVED_HOOKS]
        for item in config:
            _remove_obsolete_names(item)


def _get_type_name(config: Any) -> str:
    return str(config.get("type")).removeprefix("mmpretrain.") if isinstance(config, dict) else ""
