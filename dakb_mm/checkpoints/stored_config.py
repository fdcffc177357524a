"""Reads the config inside a checkpoint as data. mmengine would execute it."""

import ast
import contextlib
from collections.abc import Collection
from typing import Any

from mmpretrain.registry import MODELS

from ..models.backbones.pretrained import LOCAL_DIR_PREFIX
from ..utils.errors import UserError
from ..utils.registry import require_registered

# MMPretrain's other models wrap hubs, which can fetch and run code.
_SAFE_MODULES = tuple(
    f"mmpretrain.models.{group}"
    for group in ("backbones", "necks", "heads", "losses", "utils", "peft", "classifiers.image")
)
WEIGHT_SOURCES = ("init_cfg", "pretrained", "checkpoint_path")
_TIMM_SOURCES = ("cache_dir", "pretrained_cfg", "pretrained_cfg_overlay")
_PARSE_ERRORS = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


def parse_config_values(config_text: str, names: Collection[str]) -> dict[str, Any]:
    """Return the values of the top-level assignments to ``names``, omitting non-literals."""
    values = {}
    statements = []
    with contextlib.suppress(*_PARSE_ERRORS):
        statements = ast.parse(config_text).body
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)]) if name in names:
                with contextlib.suppress(*_PARSE_ERRORS):
                    values[name] = _evaluate_literal(statement.value)
    return values


def _evaluate_literal(node: ast.expr | None) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return {keyword.arg: _evaluate_literal(keyword.value) for keyword in keywords}
        case ast.Call(func=ast.Name(id="dict"), args=[ast.Dict() as only], keywords=[]):
            return _evaluate_literal(only)
        case ast.Dict(keys=keys, values=values):
            return dict(
                zip(map(_evaluate_literal, keys), map(_evaluate_literal, values), strict=True)
            )
        case ast.List(elts=items):
            return list(map(_evaluate_literal, items))
        case ast.Tuple(elts=items):
            return tuple(map(_evaluate_literal, items))
        case ast.Constant() | ast.UnaryOp():
            return ast.literal_eval(node)
    raise ValueError("not a literal")


def sanitize_model_config(config: Any) -> Any:
    """Return a model config that builds only registered modules, and fetches no weights."""
    if isinstance(config, list | tuple):
        return type(config)(map(sanitize_model_config, config))
    if not isinstance(config, dict):
        return config
    if "type" in config:
        # Layer types such as 'BN' come from mmengine's registry, the parent of this one.
        module = require_registered(config["type"], MODELS).__module__
        if module.startswith("mmpretrain.") and not module.startswith(_SAFE_MODULES):
            raise UserError(f"the checkpoint asks for {config['type']}, which could run code")
    name = str(config.get("model_name", ""))
    if ":" in name and not config.get("timm_config"):
        raise UserError(f"the checkpoint asks for {name}, which needs a network")
    if name.startswith(LOCAL_DIR_PREFIX):  # The path is private, and invalid on other machines.
        config = {**config, "model_name": config["timm_config"]["architecture"]}
    # A scope is a module to import, and batch augments are for training alone.
    dropped = ("_scope_", "train_cfg", "batch_augments", *WEIGHT_SOURCES, *_TIMM_SOURCES)
    # In LoRA's targets, a type is a layer's name.
    return {
        key: value if key == "targets" else sanitize_model_config(value)
        for key, value in config.items()
        if key not in dropped
    }
