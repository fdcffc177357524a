"""Resolves a model config to plain data, and selects the settings that determine its output."""

from typing import Any

from mmpretrain.models import ImageClassifier
from mmpretrain.registry import MODELS

from ..utils.registry import get_registered_class, get_serializable_defaults, to_serializable
from .contract import Classifier, CompletesArguments, HasPreprocessorConfig, SelectsSettings

SUBMODULE_KEYS = ("backbone", "neck", "head", "data_preprocessor", "module")
# These arguments affect only initialisation or training, or show in the shapes of the weights.
NON_OUTPUT_ARGUMENTS = {
    *("init_cfg", "pretrained", "checkpoint_path", "train_cfg", "batch_augments", "to_onehot"),
    *("loss", "topk", "cal_acc", "frozen", "frozen_stages", "norm_eval", "with_cp"),
    *("grad_checkpointing", "drop_rate", "drop_path_rate", "in_channels", "num_classes", "_scope_"),
    *("int8", "fit_reduction"),
}


def resolve_defaults(config: Any) -> Any:
    """Return a model config as plain data, with the default arguments of each module written in."""
    if isinstance(config, list | tuple):
        return [resolve_defaults(item) for item in config]
    if not isinstance(config, dict):
        return None
    cls = get_registered_class(config.get("type"), MODELS)
    # MMPretrain is pinned to one series, so its defaults cannot change.
    is_upstream = cls is None or cls.__module__.startswith(("mmpretrain.", "mmengine."))
    defaults = {} if is_upstream else get_serializable_defaults(cls)
    defaults = {key: value for key, value in defaults.items() if key not in SUBMODULE_KEYS}
    resolved = to_serializable(defaults | dict(config))
    if cls is not None:
        resolved["type"] = resolved["type"].removeprefix("mmpretrain.")
    if isinstance(cls, CompletesArguments):
        resolved = cls.complete(resolved)
    if "branches" in config:
        branches = config["branches"]
        resolved["branches"] = {name: resolve_defaults(branches[name]) for name in branches}
    for key in SUBMODULE_KEYS:
        if key in config:
            resolved[key] = resolve_defaults(config[key])
    return resolved


def add_preprocessor_config(config: dict[str, Any], model: Classifier) -> dict[str, Any]:
    """Return a resolved config with the mean and std that the built ``model`` derived."""
    if not isinstance(model, HasPreprocessorConfig):
        return config
    return {**config, "data_preprocessor": resolve_defaults(model.preprocessor_config)}


def select_output_settings(config: Any) -> Any:
    """Return the part of a resolved config that changes the output but not the weights' shapes."""
    if not isinstance(config, dict):
        return [select_output_settings(item) for item in config] if config else None
    cls = get_registered_class(config.get("type"), MODELS)
    excluded = {*NON_OUTPUT_ARGUMENTS, *SUBMODULE_KEYS}
    settings = {key: value for key, value in config.items() if key not in excluded}
    if isinstance(cls, SelectsSettings):
        settings = cls.settings(settings)
    elif cls is ImageClassifier or settings.get("type") == "ClsDataPreprocessor":
        del settings["type"]
    if "branches" in config:
        branches = config["branches"]
        settings["branches"] = {name: select_output_settings(branches[name]) for name in branches}
    submodules = {key: config[key] for key in SUBMODULE_KEYS if config.get(key)}
    return settings | {key: select_output_settings(value) for key, value in submodules.items()}


def list_branches(config: Any) -> list[Any]:
    """Return the configs that have a backbone: a joined model's branches, or the model itself."""
    if not config.get("branches"):
        return [config]
    return [branch for branch in config["branches"].values() if branch]
