"""Reads a model from any source into the current format, and rewrites a checkpoint file."""

import pickle
import re
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from mmengine.runner.checkpoint import CheckpointLoader

from ..utils.errors import UserError
from ..utils.files import write_atomically
from ..utils.upstream import force_weights_only_loading
from .metadata import ModelRecord
from .migrations import format_1, format_2, removed_names
from .model_directory import (
    WEIGHTS_FILE,
    download_hub_model,
    is_model_directory,
    read_model_directory,
)
from .schema import FORMAT, META_KEY, decode_record, encode_record, get_format
from .work_dir import WorkDir


@dataclass
class Checkpoint:
    """A loaded checkpoint.

    Attributes:
        path: Its file, directory or URL.
        content: mmengine's checkpoint dict.
        record: What is stored beside the weights. None for a bare state dict.
    """

    path: str
    content: dict[str, Any]
    record: ModelRecord | None

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        """The state dict, without a model wrapper's ``module.`` prefix."""
        stored = self.content.get("state_dict", self.content)
        weights = OrderedDict((name.removeprefix("module."), stored[name]) for name in stored)
        # Some MMPretrain backbones convert their keys by the module versions in this attribute.
        vars(weights).update(getattr(stored, "__dict__", {}))
        return weights

    @property
    def package_record(self) -> ModelRecord | None:
        """The record, if the model was trained with this package."""
        if not self.record or not self.record.metadata.model_config:
            return None
        meta = self.content["meta"]
        # A stock runner stores the config as text, in which custom_imports names this package.
        return self.record if META_KEY in meta or "dakb_mm" in meta.get("cfg", "") else None

    def require_record(self) -> ModelRecord:
        """Return the record, or raise ``UserError`` if it cannot rebuild the model."""
        if not self.record or not self.record.metadata.model_config:
            raise UserError(
                f"refused {self.path}, which holds no model config as plain data: "
                "give a checkpoint that training saved"
            )
        return self.record

    def write(self) -> None:
        """Replace the file at ``path`` atomically by ``content`` and ``record``."""
        if self.record:
            self.content["meta"][META_KEY] = encode_record(self.record)
        with write_atomically(self.path) as temporary_path, temporary_path.open("wb") as file:
            try:
                torch.save(self.content, file)
            except RuntimeError as error:  # torch's writer fails again on close, hiding the cause.
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise


def read_checkpoint(source: str | Path) -> Checkpoint:
    """Read a model of any released format, without executing code from it.

    Args:
        source: A checkpoint file, a URL, a work dir, a model directory or a hub id.

    Returns:
        The checkpoint, migrated to the current format.
    """
    path = download_hub_model(str(source)) or Path(source).expanduser()
    if path.is_dir() and (WorkDir(path).has_run or not is_model_directory(path)):
        path = WorkDir(path).find_active_checkpoint()
    if path.is_dir() or (path.name == WEIGHTS_FILE and path.is_file()):
        checkpoint = _read_directory(path)
    else:
        checkpoint = _read_file(str(source if _is_url(str(source)) else path))
    if checkpoint.record:
        removed_names.upgrade_checkpoint(checkpoint.record, checkpoint.content)
    return checkpoint


def _is_url(source: str) -> bool:
    return "://" in source


def _read_directory(path: Path) -> Checkpoint:
    record, weights = read_model_directory(path if path.is_dir() else path.parent)
    meta = {META_KEY: {}, "dataset_meta": {"classes": record.metadata.classes}}
    return Checkpoint(str(path), {"meta": meta, "state_dict": weights}, record)


def _read_file(source: str) -> Checkpoint:
    content = _load_content(source)
    if not isinstance(content, dict):
        raise UserError(f"{source} holds no model: give a checkpoint")
    meta = content.get("meta")
    if not isinstance(meta, dict):
        return Checkpoint(source, content, None)
    format_version = get_format(meta)
    if format_version > FORMAT:
        raise UserError(f"a newer dakb_mm wrote {source}: upgrade to read it")
    if format_version == 1:
        directory = None if _is_url(source) else Path(source).parent
        return Checkpoint(source, content, format_1.migrate_checkpoint(content, directory))
    stored = meta[META_KEY]
    if format_version == 2:
        stored = format_2.migrate_record(stored)
    return Checkpoint(source, content, decode_record(stored))


def _load_content(source: str) -> Any:
    """Unpickle tensors and plain data only, unless the user has told torch to trust all files."""
    is_url = _is_url(source)
    if not is_url and not Path(source).is_file():
        raise FileNotFoundError(f"checkpoint {source} does not exist")
    try:
        if is_url:
            with force_weights_only_loading():
                return CheckpointLoader.load_checkpoint(source, "cpu")
        return torch.load(source, map_location="cpu")
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
        if isinstance(error, PermissionError) or (is_url and isinstance(error, OSError)):
            raise
        refused_global = re.search(r"GLOBAL (\S+)", str(error))
        if refused_global:
            raise UserError(
                f"refused {source}: it asks for {refused_global[1]}, so loading it could run "
                "code. If you trust the file, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1"
            ) from error
        raise UserError(f"{source} is damaged or is not a checkpoint: copy it again") from error
