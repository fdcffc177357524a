"""Hashes weights and settings, with the same result on every machine."""

import hashlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Their releases keep a model's output, so only their class names are hashed.
_STABLE_PACKAGES = {"torch", "torchvision", "timm", "mmengine", "mmcv", "mmpretrain", "dakb_mm"}


def compute_fingerprint(*values: Any) -> str:
    """Hash plain data, tensors and classes to 32 hex digits. A user's class adds its source."""
    digest = hashlib.sha256()
    for chunk in _iterate_bytes(values):
        digest.update(chunk)
    return digest.hexdigest()[:32]


def _iterate_bytes(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor | np.ndarray):
        tensor = torch.as_tensor(value).detach().cpu()
        yield f"{tensor.dtype} {tuple(tensor.shape)}".encode()
        yield tensor.contiguous().flatten().view(torch.uint8).numpy()
    elif isinstance(value, dict):
        yield from _iterate_bytes(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}".encode()
        for item in value:
            yield from _iterate_bytes(item)
    elif isinstance(value, type):
        yield value.__qualname__.encode()
        if value.__module__.partition(".")[0] not in _STABLE_PACKAGES:
            with suppress(OSError, TypeError, KeyError):  # A notebook's classes have no file.
                yield inspect.getsource(sys.modules[value.__module__]).encode()
    else:
        yield f"{value!r},".encode()
