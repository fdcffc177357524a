"""Checks for optional dependencies."""

import importlib.util
import shlex
import sys

import torch

from .errors import UserError

# For each extra, a map from its modules to the distributions that provide them.
_EXTRAS = {
    "export": {"onnx": "onnx", "onnxscript": "onnxscript", "onnxruntime": "onnxruntime"},
    "page": {"flask": "flask", "waitress": "waitress"},
}


def require_extra(extra: str, purpose: str) -> None:
    """Raise a ``UserError`` with the install command if an extra is not installed.

    Args:
        extra: The name of the extra, ``'export'`` or ``'page'``.
        purpose: The feature that needs it, which starts the message.
    """
    requirements = _EXTRAS[extra].items()
    missing = [package for module, package in requirements if not importlib.util.find_spec(module)]
    if extra == "export" and torch.__version__ < "2.9":
        missing += ["--upgrade", "torch", "torchvision"]
    if missing:
        install = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        raise UserError(f"{purpose} needs the {extra} extra: run `{install}`")
