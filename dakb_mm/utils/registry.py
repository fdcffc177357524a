"""Introspection of configs: registered classes, their constructor arguments and their values."""

import inspect
from collections.abc import Iterator
from typing import Any

from mmengine.registry import Registry

from .errors import UserError

_VARIADIC = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)


def get_registered_class(name: Any, registry: Registry) -> Any:
    """Return the class that a config's ``type`` names, or None if it is not registered.

    Unlike ``Registry.get``, this never imports a dotted name.
    """
    if isinstance(name, type):
        return name
    name = name.removeprefix("mmpretrain.") if isinstance(name, str) else ""
    return registry.get(name) if name.isidentifier() else None


def require_registered(name: Any, registry: Registry) -> Any:
    """Return the registered class that a checkpoint names, or raise ``UserError``.

    Loading a checkpoint must never import a module.
    """
    cls = get_registered_class(name, registry)
    if cls is None:
        raise UserError(
            f"refused the checkpoint's {name!r}, which is not registered: if it is a custom "
            "class, import its module first, as with --import MODULE"
        )
    return cls


def get_constructor_arguments(cls: type) -> dict[str, Any]:
    """Map each constructor argument to its default, following ``**kwargs`` to base classes."""
    arguments: dict[str, Any] = {}
    for parent in cls.__mro__[:-1]:
        if "__init__" in vars(parent):
            _, *parameters = inspect.signature(parent.__init__).parameters.values()  # type: ignore[misc]
            named = [parameter for parameter in parameters if parameter.kind not in _VARIADIC]
            arguments = {parameter.name: parameter.default for parameter in named} | arguments
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
                break
    return arguments


def get_serializable_defaults(cls: type) -> dict[str, Any]:
    """Return the constructor defaults that a checkpoint can store."""
    return {
        name: value
        for name, value in get_constructor_arguments(cls).items()
        if is_serializable(value)
    }


def is_dakb_class(cls: type) -> bool:
    """Return whether this package defines ``cls``."""
    return cls.__module__.startswith("dakb_mm.")


def is_serializable(value: Any) -> bool:
    """Return whether ``value`` is None, a string, a number, or a list or tuple of those."""
    if isinstance(value, list | tuple):
        return all(map(is_serializable, value))
    return value is None or isinstance(value, str | int | float)


def to_serializable(config: Any) -> Any:
    """Copy a config into built-in types: a class becomes its name, and other objects strings."""
    if isinstance(config, dict):
        return {key: to_serializable(value) for key, value in config.items()}
    if isinstance(config, list | tuple):
        return (list if isinstance(config, list) else tuple)(map(to_serializable, config))
    return config if is_serializable(config) else getattr(config, "__name__", str(config))


def flatten_config(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value with its dotted ``--cfg-options`` key, normalized for comparison.

    Lists become tuples, and floats are rounded to nine significant digits.
    """
    if isinstance(config, dict):
        children = config.items()
    elif isinstance(config, list | tuple) and not is_serializable(config):
        children = dict(enumerate(config)).items()
    else:
        yield prefix, _normalize_value(config)
        return
    for key, value in children:
        if key not in ("_scope_", "_delete_"):
            yield from flatten_config(value, f"{prefix}.{key}" if prefix else str(key))


def _normalize_value(value: Any) -> Any:
    if isinstance(value, float):  # 255 * 0.485 must equal the literal 123.675.
        return float(f"{value:.9g}")
    return tuple(map(_normalize_value, value)) if isinstance(value, list | tuple) else value
