"""Decides what happens to each override, and to each difference between config and checkpoint.

``diff_configs`` finds the differences, and ``_POLICY`` says what to do with each key.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.logging import print_log
from mmpretrain.registry import TRANSFORMS

from ..checkpoints import TRAINING_CONFIG_KEYS, ModelMetadata, TrainingState, get_dataset_config
from ..checkpoints.stored_config import WEIGHT_SOURCES
from ..datasets.builder import is_indexed_dataset
from ..images import SPLITS
from ..models.config import SUBMODULE_KEYS, list_branches, resolve_defaults, select_output_settings
from ..utils.errors import UserError
from ..utils.registry import flatten_config, is_serializable, require_registered, to_serializable
from .config import get_classifier_config, get_seed, get_stage_lengths


class Action(Enum):
    """What to do about a config key."""

    ALLOW = "apply the config's value"
    RESET_OPTIMIZER = "apply the config's value, and discard the optimiser's state"
    RESTORE = "use the checkpoint's value, unless the key is an override: then refuse"
    REFUSE_OVERRIDE = "refuse, if the key is an override"
    REFUSE = "refuse"
    NO_EFFECT = "refuse an override, whatever any checkpoint holds"


@dataclass(frozen=True)
class RunContext:
    """Holds the facts that the policy depends on.

    Attributes:
        cfg: The normalised config.
        overrides: The config keys that the caller set explicitly.
        state: Of the checkpoint that is resumed or tested.
        is_test: False for training.
        is_work_dir_config: Whether ``cfg`` is the resumed run's own ``config.py``. It differs from
            the checkpoint only if it was edited, so each of its keys counts as an override.
        is_restart: Whether a finished closed-form fit is repeated with a hold-out, to fine-tune it.
        has_val_split: Whether the data has a validation split of its own.
    """

    cfg: Config
    overrides: Collection[str] = ()
    state: TrainingState = field(default_factory=TrainingState)
    is_test: bool = False
    is_work_dir_config: bool = False
    is_restart: bool = False
    has_val_split: bool = False

    @property
    def stage1_length(self) -> int:
        return get_stage_lengths(self.cfg.train_cfg)[0]

    @property
    def stage2_length(self) -> int:
        return get_stage_lengths(self.cfg.train_cfg)[1]

    @property
    def has_closed_form_fit(self) -> bool:
        return bool(self.stage1_length and self.cfg.train_cfg.get("direct_fit"))

    @property
    def is_in_stage1(self) -> bool:
        return self.state.stage == 1

    @property
    def is_scheduler_running(self) -> bool:
        """A scheduler's state holds its learning rates, its step count and its end."""
        return self.state.stage == 2 and bool(self.cfg.get("param_scheduler"))

    @property
    def is_complete(self) -> bool:
        length = self.stage1_length + self.stage2_length
        return self.state.is_finished and length == self.state.completed_steps


class Rule(NamedTuple):
    """Applies ``action`` to the keys with one of ``prefixes``, in runs that meet ``condition``."""

    action: Action
    prefixes: tuple[str, ...]
    condition: Callable[[RunContext], Any] = lambda run: True
    message: str = ""


def _list_dataset_keys(names: Collection[str], splits: Collection[str] = SPLITS) -> tuple[str, ...]:
    return tuple(f"{split}_dataloader.dataset.{name}" for split in splits for name in names)


_ANY_KEY = ("",)
_MODEL_AND_DATA = ("model", "train_dataloader", "val_dataloader", "test_dataloader")
_PREPROCESSING = ("pipeline", "decoding")
_SPLIT_KEYS = (
    *_list_dataset_keys(("holdout", "holdout_seed", "label_column")),
    *_list_dataset_keys(("split",), ("train", "val")),
)
_STAGE1_OPTIMIZER = ("train_cfg.stage1_optimizer",)
_NO_STAGE2 = "this run has no stage 2: raise `max_epochs`, or leave it out"
_CONTRADICTION = (
    "{override} contradicts the checkpoint ({difference}): a model keeps the settings that it was "
    "trained with, so leave the change out, or train a new model with it"
)
_CANNOT_RESUME = (
    "cannot resume with this change ({difference}): use the run's own config.py, or start a new "
    "run from its weights with load_from=WORK_DIR"
)
# The first rule that matches a key applies.
_POLICY = (
    # Overrides of a part of training that the run does not have.
    Rule(
        Action.NO_EFFECT,
        ("optim_wrapper.optimizer", "optim_wrapper.paramwise_cfg", "param_scheduler"),
        lambda run: not run.stage2_length,
        _NO_STAGE2,
    ),
    Rule(
        Action.NO_EFFECT,
        ("optim_wrapper.paramwise_cfg.custom_keys.neck",),
        lambda run: not any(branch.get("neck") for branch in list_branches(run.cfg.model)),
        "this model has no neck: leave it out",
    ),
    Rule(
        Action.NO_EFFECT,
        ("precision",),
        lambda run: not run.stage2_length and run.cfg.get("precision") == "mixed",
        _NO_STAGE2,
    ),
    Rule(
        Action.NO_EFFECT,
        _STAGE1_OPTIMIZER,
        lambda run: not run.stage1_length,
        "this run has no stage 1: set optim_wrapper.optimizer",
    ),
    Rule(
        Action.NO_EFFECT,
        _STAGE1_OPTIMIZER,
        lambda run: run.has_closed_form_fit,
        "the closed-form fit has no optimiser: leave it out",
    ),
    Rule(
        Action.NO_EFFECT,
        ("train_cfg.class_prior", "train_cfg.use_names"),
        lambda run: not run.has_closed_form_fit,
        "this run has no closed-form fit: leave it out",
    ),
    Rule(
        Action.NO_EFFECT,
        _list_dataset_keys(("holdout",)),
        lambda run: run.has_val_split and get_dataset_config(run.cfg, "train").get("holdout"),
        "the data has a validation split of its own: leave it out",
    ),
    # Testing and resuming.
    Rule(
        Action.REFUSE,
        ("model",),
        message="{path} does not fit this config ({difference}): use the config.py in its work dir",
    ),
    # Testing. Test-time augmentation wraps the model in ``module``, and has its own pipeline.
    Rule(
        Action.RESTORE,
        _list_dataset_keys(_PREPROCESSING, ("test",)),
        lambda run: run.is_test and "module" not in run.cfg.model,
        _CONTRADICTION,
    ),
    Rule(
        Action.REFUSE_OVERRIDE,
        ("train_", "optim_wrapper", "param_scheduler", "auto_scale_lr"),
        lambda run: run.is_test,
        "{override} is for training, and changes no test: leave it out",
    ),
    Rule(Action.ALLOW, _ANY_KEY, lambda run: run.is_test),
    # Resuming.
    Rule(Action.RESTORE, _list_dataset_keys(_PREPROCESSING), message=_CONTRADICTION),
    Rule(Action.ALLOW, _ANY_KEY, lambda run: run.is_restart),
    Rule(Action.RESTORE, _SPLIT_KEYS, message=_CONTRADICTION),
    Rule(
        Action.REFUSE,
        ("train_dataloader.batch_size",),
        lambda run: run.is_scheduler_running,
        _CANNOT_RESUME,
    ),
    Rule(
        Action.ALLOW,
        (
            *("train_dataloader", "val_dataloader", "test_dataloader"),
            *("train_cfg.max_", "train_cfg.val_", "train_cfg.cache", "train_cfg.dynamic_intervals"),
            *("optim_wrapper.type", "optim_wrapper.dtype", "optim_wrapper.loss_scale"),
            *("optim_wrapper.accumulative_counts", "optim_wrapper.clip_grad"),
        ),
    ),
    Rule(Action.ALLOW, ("randomness.seed",), lambda run: get_seed(run.cfg) is None),
    Rule(
        Action.ALLOW,
        ("train_cfg.stage1_epochs",),
        lambda run: (
            run.is_in_stage1
            and run.stage1_length >= run.state.completed_steps
            and not run.cfg.train_cfg.get("direct_fit")
        ),
    ),
    Rule(Action.ALLOW, _STAGE1_OPTIMIZER, lambda run: not run.stage1_length),
    Rule(Action.ALLOW, ("optim_wrapper", "param_scheduler"), lambda run: run.is_in_stage1),
    Rule(
        Action.RESET_OPTIMIZER,
        _STAGE1_OPTIMIZER,
        lambda run: run.is_in_stage1 and run.stage1_length > run.state.completed_steps,
    ),
    Rule(
        Action.RESET_OPTIMIZER,
        ("optim_wrapper", "auto_scale_lr"),
        lambda run: not (run.is_scheduler_running or run.is_complete),
    ),
    Rule(Action.REFUSE, _ANY_KEY, message=_CANNOT_RESUME),
)


class Difference(NamedTuple):
    """One dotted config key whose value differs from the checkpoint's."""

    key: str
    stored: Any
    current: Any

    def __str__(self) -> str:
        return f"{self.key} was {self.stored!r} and is now {self.current!r}"


def diff_configs(stored: Any, current: Any, prefix: str = "") -> list[Difference]:
    """Compare two configs, treating empty and missing values as equal.

    Returns:
        The differences by key, but with each ``type`` first, since that explains the rest.
    """
    stored_values = _flatten_non_empty(stored, prefix)
    current_values = _flatten_non_empty(current, prefix)
    keys = stored_values.keys() | current_values.keys()
    differences = (
        Difference(key, stored_values.get(key), current_values.get(key))
        for key in sorted(keys, key=lambda key: (not key.endswith("type"), key))
    )
    return [difference for difference in differences if difference.stored != difference.current]


def _flatten_non_empty(config: Any, prefix: str) -> dict[str, Any]:
    return {
        key: value for key, value in flatten_config(to_serializable(config), prefix) if value != ()
    }


def find_rule(key: str, run: RunContext) -> Rule:
    """Return the rule for a key whose value differs from the checkpoint's."""
    rules = (rule for rule in _POLICY if rule.action is not Action.NO_EFFECT)
    return next(rule for rule in rules if key.startswith(rule.prefixes) and rule.condition(run))


def require_effective_overrides(run: RunContext) -> None:
    """Raise ``UserError`` for an override of a part of training that the run does not have."""
    rules = [rule for rule in _POLICY if rule.action is Action.NO_EFFECT and rule.condition(run)]
    for key in run.overrides:
        for rule in rules:
            if key.startswith(rule.prefixes):
                raise UserError(f"`{key}` would change nothing, since {rule.message}")


def reconcile_config(run: RunContext, stored: ModelMetadata, path: str) -> bool:
    """Apply the policy to each difference between ``run.cfg`` and a checkpoint, in place.

    Args:
        run: The test or resumed run.
        stored: The checkpoint's metadata.
        path: The checkpoint, for error messages.

    Returns:
        Whether the optimiser's stored state must be discarded.
    """
    model_config = get_classifier_config(run.cfg)
    model_config.setdefault("data_preprocessor", {})
    if not run.is_test:
        _restore_classifier_multiplier(run, stored)
    _fill_model_defaults(model_config, stored.model_config)
    stored_sections = _select_sections(stored.model_config, stored.training_config)
    current_sections = _select_sections(resolve_defaults(model_config), run.cfg)
    has_schedule = bool(stored.training_config.get("train_cfg"))
    if run.is_test:
        # A run may have only a validation pipeline, which then serves for testing.
        stored_sections["test_dataloader"] = {"dataset": stored.preprocessing_config}
    elif not has_schedule:  # An old checkpoint may store no training settings to compare with.
        current_sections = {name: current_sections[name] for name in _MODEL_AND_DATA}
        for sections in (stored_sections, current_sections):
            sections["train_dataloader"].pop("batch_size", None)

    actions = set()
    restored = set()
    for name, section in current_sections.items():
        for difference in diff_configs(stored_sections[name], section, name):
            rule = find_rule(difference.key, run)
            actions.add(rule.action)
            setting = ".".join(difference.key.split(".")[:3])
            if rule.action is not Action.RESTORE:
                _enforce_refusal(rule, difference, run, path)
            elif setting not in restored:
                restored.add(setting)
                _restore_dataset_setting(rule, difference, run, stored_sections[name])
    if has_schedule and not (run.is_test or run.is_restart):
        _require_compatible_length(run)
    return Action.RESET_OPTIMIZER in actions


def _select_sections(model_config: dict, config: Any) -> dict[str, Any]:
    """Return the sections to compare, without differences that cannot matter."""
    sections = {"model": select_output_settings(model_config)}
    sections |= {key: config.get(key) or None for key in TRAINING_CONFIG_KEYS}
    for split in SPLITS:
        loader = sections[f"{split}_dataloader"] or {}
        sections[f"{split}_dataloader"] = {**loader, "dataset": get_dataset_config(config, split)}
    sections["train_cfg"] = {"direct_fit": False, **(sections["train_cfg"] or {})}
    sections["randomness"] = {"seed": get_seed(config)}
    scaling = sections["auto_scale_lr"] or {}
    batch_size = sections["train_dataloader"].get("batch_size")
    sections["auto_scale_lr"] = (
        {**scaling, "batch_size": batch_size} if scaling.get("enable") else {}
    )
    return sections


def _restore_classifier_multiplier(run: RunContext, stored: ModelMetadata) -> None:
    """A config that gets its plain classifier from the checkpoint gets its ``lr_mult`` too."""
    is_plain = (stored.model_config.get("head") or {}).get("standardize") is False
    is_override = any(key.startswith("optim_wrapper.paramwise_cfg") for key in run.overrides)
    if not is_plain or is_override or "standardize" in (run.cfg.model.get("head") or {}):
        return
    paramwise = (stored.training_config.get("optim_wrapper") or {}).get("paramwise_cfg") or {}
    multiplier = (paramwise.get("custom_keys") or {}).get("head.fc")
    if multiplier:
        key = "optim_wrapper.paramwise_cfg.custom_keys"
        run.cfg.merge_from_dict({key: {"head.fc": multiplier}})


def _fill_model_defaults(config: Any, stored: Any) -> None:
    """Copy each stored argument that ``config`` omits, so that no changed default applies."""
    if isinstance(config, list) and isinstance(stored, list):  # A list of necks.
        for item, stored_item in zip(config, stored, strict=False):
            _fill_model_defaults(item, stored_item)
    if not isinstance(config, dict) or not isinstance(stored, dict):
        return
    if str(config.get("type")).removeprefix("mmpretrain.") == str(stored.get("type")):
        excluded = (*WEIGHT_SOURCES, *SUBMODULE_KEYS, "_scope_", "timm_config")
        for key, value in stored.items():
            if is_serializable(value) and key not in excluded:
                config.setdefault(key, value)
        # The stored timm config saves a request to the hub.
        if "timm_config" in stored and config.get("model_name") == stored["model_name"]:
            config.setdefault("timm_config", stored["timm_config"])
    for key in SUBMODULE_KEYS:
        _fill_model_defaults(config.get(key), stored.get(key))
    for name, branch in (config.get("branches") or {}).items():
        _fill_model_defaults(branch, stored.get("branches", {}).get(name))


def _enforce_refusal(rule: Rule, difference: Difference, run: RunContext, path: str) -> None:
    override = next((key for key in run.overrides if difference.key.startswith(key)), None)
    if rule.action is Action.REFUSE or (rule.action is Action.REFUSE_OVERRIDE and override):
        raise UserError(
            rule.message.format(path=path, difference=difference, override=f"`{override}`")
        )


def _restore_dataset_setting(
    rule: Rule, difference: Difference, run: RunContext, stored_loader: dict
) -> None:
    loader_name, _, name, *_ = difference.key.split(".")
    dataset = get_dataset_config(run.cfg, loader_name.removesuffix("_dataloader"))
    stored_dataset = stored_loader["dataset"] or {}
    if not dataset or name not in stored_dataset:
        return
    if name != "pipeline" and not is_indexed_dataset(dataset):
        return
    setting = f"{loader_name}.dataset.{name}"
    if name in dataset:
        overrides = [f"`{key}`" for key in run.overrides if key.startswith(setting)]
        if run.is_work_dir_config or overrides:
            override = "the config" if run.is_work_dir_config else overrides[0]
            raise UserError(rule.message.format(override=override, difference=difference))
        print_log(
            f"Using the checkpoint's {difference.key}={difference.stored!r}, in place of the "
            f"config's {difference.current!r}.",
            "current",
        )
    for key, value in flatten_config(stored_dataset[name], setting):
        if key.endswith(".type"):
            require_registered(value, TRANSFORMS)
    dataset[name] = stored_dataset[name]


def _require_compatible_length(run: RunContext) -> None:
    length = run.stage1_length + run.stage2_length
    state = run.state
    if length < state.completed_steps:
        reason = f"it is at {state.step_unit} {state.completed_steps}, past the new end at {length}"
    elif run.is_scheduler_running and length != state.planned_steps:
        reason = f"its schedule ends at {state.planned_steps}, not {length}"
    else:
        return
    raise UserError(_CANNOT_RESUME.format(difference=reason))
