"""Rejects config keys that nothing reads, and suggests the key that was meant."""

from collections.abc import Collection, Iterable
from typing import Any

from mmengine.config import Config
from mmengine.runner import Runner
from mmpretrain import registry

from ..utils.errors import UserError, find_closest_name
from ..utils.registry import (
    flatten_config,
    get_constructor_arguments,
    get_registered_class,
    is_dakb_class,
)

# The runner's arguments, and what else is read from the top level of a config.
_TOP_LEVEL_KEYS = {
    *get_constructor_arguments(Runner).keys() - {"cfg"},
    *("device", "precision", "compile", "custom_imports", "runner_type", "model_wrapper_cfg"),
    *("find_unused_parameters", "sync_bn", "activation_checkpointing", "efficient_conv_bn_eval"),
    *("tta", "tta_model", "tta_pipeline"),
}
# mmengine silently ignores any other key in these sections.
_SECTION_KEYS = {
    "env_cfg": ("cudnn_benchmark", "mp_cfg", "dist_cfg", "resource_limit"),
    "auto_scale_lr": ("enable", "base_batch_size"),
    "randomness": ("seed", "diff_rank_seed", "deterministic"),
}
_PARAMWISE_KEYS = (
    *("custom_keys", "bypass_duplicate", "layer_decay_rate", "bias_lr_mult", "bias_decay_mult"),
    *("norm_decay_mult", "flat_decay_mult", "dwconv_decay_mult", "dcn_offset_lr_mult"),
)
# A config inherits these keys from our schedules or MMPretrain's, even if its model lacks them.
_INHERITED_CUSTOM_KEYS = (
    "neck",
    "head.fc",
    ".absolute_pos_embed",
    ".relative_position_bias_table",
    ".cls_token",
    ".pos_embed",
)
_REGISTRIES = (registry.MODELS, registry.HOOKS, registry.LOOPS, registry.DATASETS)


def require_known_keys(cfg: Config, keys: Iterable[str]) -> None:
    """Raise ``UserError`` if nothing reads a dotted key that is already merged into ``cfg``."""
    for key in keys:
        node: Any = cfg
        names = key.split(".")
        for depth, name in enumerate(names):
            known = _get_known_keys(names[:depth], node)
            if known is not None and name not in {*known, "_delete_", "_scope_"}:
                suggestion = _suggest_key(cfg, names, depth, known)
                raise UserError(f"nothing reads the option {key}: {suggestion}")
            if not isinstance(node, Config | dict | list | tuple):
                break
            node = node[int(name)] if isinstance(node, list | tuple) else node.get(name)


def _get_known_keys(path: list[str], node: Any) -> Collection[str] | None:
    """Return the keys that are read from the section at ``path``, or None if that is unknown."""
    if not path:
        return _TOP_LEVEL_KEYS
    if not isinstance(node, dict):
        return None
    if path[-2:-1] == ["branches"]:
        return ("backbone", "neck", "head")
    if path[-1] == "paramwise_cfg":
        return _PARAMWISE_KEYS
    if path[-3:-1] == ["paramwise_cfg", "custom_keys"]:
        return ("lr_mult", "decay_mult", "lr", "weight_decay", "momentum", "betas", "eps")
    if path[0] == "default_hooks" and len(path) == 2 and "type" not in node:
        return ("type",)
    candidates = (get_registered_class(node.get("type"), group) for group in _REGISTRIES)
    cls = next(filter(None, candidates), None)
    # Third-party classes may accept more than their signatures show.
    if cls and (is_dakb_class(cls) or cls.__name__ == "CheckpointHook"):
        return {"type", "priority", *get_constructor_arguments(cls)}
    return _SECTION_KEYS.get(".".join(path))


def _suggest_key(cfg: Config, names: list[str], depth: int, known: Collection[str]) -> str:
    if names[0] == "model" and depth == 1 and cfg.model.get("branches"):
        suffix = ".".join(names[1:])
        choices = [f"model.branches.{branch}.{suffix}" for branch in cfg.model.branches]
        return f"this model joins several backbones, so give {' or '.join(choices)}"

    key = ".".join(names)
    sections = {name: value for name, value in cfg.to_dict().items() if name in _TOP_LEVEL_KEYS}
    candidates = [candidate for candidate, _ in flatten_config(sections) if candidate != key]
    candidates += [f"{section}.{name}" for section, keys in _SECTION_KEYS.items() for name in keys]
    completions = [candidate for candidate in candidates if candidate.endswith(f".{key}")]
    if completions:
        return f"did you mean {min(completions, key=len)}?"
    similar_key = find_closest_name(key, candidates) if set(known) == {"type"} else None
    if similar_key:
        return f"did you mean {similar_key}?"
    similar_name = find_closest_name(names[depth], known)
    if similar_name:
        return f"did you mean {'.'.join([*names[:depth], similar_name, *names[depth + 1 :]])}?"
    return "check its name against the config"


def require_matching_custom_keys(optim_wrapper: dict, parameter_names: Collection[str]) -> None:
    """Raise ``UserError`` if a key of ``paramwise_cfg.custom_keys`` matches no parameter."""
    for key in (optim_wrapper.get("paramwise_cfg") or {}).get("custom_keys", ()):
        if key in _INHERITED_CUSTOM_KEYS or any(key in name for name in parameter_names):
            continue
        candidates = {part for name in parameter_names for part in (name, *name.split("."))}
        similar = find_closest_name(key, candidates)
        advice = f"did you mean {similar!r}?" if similar else "remove it"
        raise UserError(f"paramwise_cfg.custom_keys has {key!r}, which no parameter has: {advice}")
