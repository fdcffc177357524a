"""Pretrained weights: resolving a model name to its config and files, and loading them fully."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import errors as hub_errors
from mmengine.runner import CheckpointLoader
from timm.models._hub import load_model_config_from_hf, load_model_config_from_path
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...utils.errors import UserError
from ...utils.registry import to_serializable
from ...utils.upstream import force_weights_only_loading
from . import siglip

HUB_PREFIX = "hf-hub:"
LOCAL_DIR_PREFIX = "local-dir:"
# The keys of timm's pretrained_cfg that a network still needs after its weights are loaded.
_INPUT_CONFIG_KEYS = ("mean", "std", "input_size", "fixed_input_size")
_WEIGHT_LOCATION_KEYS = ("source", "file", "hf_hub_id", "hf_hub_filename")
_LOCAL_FILE_HINT = "set model.backbone.checkpoint_path to a local file of this model's timm weights"
# trunc_normal_ is implemented with uniform_ and erfinv_.
_RANDOM_INIT_FUNCTIONS = {
    "uniform_",
    "normal_",
    "kaiming_uniform_",
    "kaiming_normal_",
    "trunc_normal_",
    "erfinv_",
}
_MAX_REPORTED_KEYS = 3
IS_CHECKPOINT_EXPECTED = ContextVar("is_checkpoint_expected", default=False)


@contextmanager
def skip_pretrained_weights(enabled: bool = True) -> Iterator[None]:
    """Build backbones without their pretrained weights, because a checkpoint will replace them.

    Call ``load_missing_backbones`` after loading the checkpoint, which may lack a backbone.
    """
    token = IS_CHECKPOINT_EXPECTED.set(enabled)
    try:
        yield
    finally:
        IS_CHECKPOINT_EXPECTED.reset(token)


def require_timm_name(name: str) -> None:
    """Raise ``UserError``, with similar names, unless timm has this architecture and tag."""
    if not timm.is_model(name):
        similar = difflib.get_close_matches(name, timm.list_models())
        hint = f"try {', '.join(similar)}" if similar else "timm.list_models() lists them"
        if "/" in name:
            hint = (
                f"use {HUB_PREFIX}OWNER/NAME for the hub, or {LOCAL_DIR_PREFIX}PATH for a directory"
            )
        raise UserError(f"timm has no model named {name!r}: {hint}")
    architecture, _, tag = name.partition(".")
    tagged_names = timm.list_pretrained(f"{architecture}.*") if tag else []
    if tagged_names and name not in tagged_names:
        raise UserError(f"timm has no weights named {name!r}: try {', '.join(tagged_names[:5])}")


def read_timm_config(model_name: str) -> dict[str, Any] | None:
    """Read the config of a model on the hub or in a local directory.

    Returns:
        None for a built-in timm name. Otherwise the ``architecture``, its ``model_args``, and
        under ``traits`` the input size and normalisation from its ``pretrained_cfg``.
    """
    if model_name == siglip.MODEL_NAME:
        return to_serializable(siglip.TIMM_CONFIG)
    if not model_name.startswith((HUB_PREFIX, LOCAL_DIR_PREFIX)):
        return None
    with wrap_load_errors(model_name):
        pretrained_cfg, architecture, model_args = _load_model_config(model_name)
    input_cfg = {key: pretrained_cfg[key] for key in _INPUT_CONFIG_KEYS if key in pretrained_cfg}
    return to_serializable(
        {"architecture": architecture, "model_args": model_args, "traits": input_cfg}
    )


def _load_model_config(model_name: str) -> tuple[dict, str, dict]:
    if model_name.startswith(HUB_PREFIX):
        return load_model_config_from_hf(model_name.removeprefix(HUB_PREFIX))
    return load_model_config_from_path(Path(model_name.removeprefix(LOCAL_DIR_PREFIX)).expanduser())


def resolve_weight_source(model_name: str, checkpoint_path: str | None) -> dict[str, Any]:
    """Return the ``pretrained_cfg`` entries that tell timm where to load the weights from."""
    if checkpoint_path:
        path = Path(checkpoint_path).expanduser()
        if not path.is_file():
            raise UserError(f"model.backbone.checkpoint_path: {path} does not exist")
        return {"file": str(path), "custom_load": path.suffix == ".npz"}
    if model_name == siglip.MODEL_NAME:
        return {"state_dict": siglip.load_image_weights()}
    if not model_name.startswith((HUB_PREFIX, LOCAL_DIR_PREFIX)):
        return {}
    pretrained_cfg = _load_model_config(model_name)[0]
    if pretrained_cfg.get("file"):
        path = Path(pretrained_cfg["file"], "model.safetensors")
        if path.is_file():  # Given only the directory, timm 1.0.22 would unpickle this file.
            return resolve_weight_source(model_name, str(path))
    return {"custom_load": False, **{key: pretrained_cfg.get(key) for key in _WEIGHT_LOCATION_KEYS}}


def find_pretrained_init(init_cfg: dict | list[dict] | None) -> dict | None:
    """Return the entry of an mmengine ``init_cfg`` that names a checkpoint, or None."""
    entries = [init_cfg] if isinstance(init_cfg, dict) else init_cfg or []
    return next((entry for entry in entries if "checkpoint" in entry), None)


def read_init_weights(init_cfg: dict) -> dict[str, Tensor]:
    """Return the tensors under ``prefix`` in the ``checkpoint`` of a ``Pretrained`` config."""
    source = str(init_cfg["checkpoint"])
    with wrap_load_errors(source), force_weights_only_loading():
        content = CheckpointLoader.load_checkpoint(source, "cpu")
        weights = content.get("state_dict", content)
    prefix = f"{init_cfg['prefix'].removesuffix('.')}." if init_cfg.get("prefix") else ""
    return {key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)}


@contextmanager
def wrap_load_errors(source: str) -> Iterator[None]:
    """Convert any failure to read the files of ``source`` to a one-line ``UserError``."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The hub client, safetensors and torch share no exception type.
        raise UserError(f"cannot load {source}: {_describe_load_error(error)}") from error


def _describe_load_error(error: Exception) -> str:
    # Offline, the client raises a subclass of EntryNotFoundError, so test for that first.
    if isinstance(error, hub_errors.LocalEntryNotFoundError | hub_errors.OfflineModeIsEnabled):
        response = getattr(error.__cause__, "response", None)
        return _describe_http_status(getattr(response, "status_code", None))
    if isinstance(error, hub_errors.GatedRepoError):
        return _describe_http_status(403)
    if isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.RevisionNotFoundError):
        return _describe_http_status(404)
    if isinstance(error, hub_errors.EntryNotFoundError | KeyError):
        return "it is not stored in timm's format, with an architecture in its config.json"
    if isinstance(error, hub_errors.HfHubHTTPError):
        return _describe_http_status(getattr(error.response, "status_code", None))
    first_lines = " ".join(str(error).splitlines()[:2])
    summary = " ".join(first_lines.split()).rstrip(".")
    return f"{summary}; check the name, or {_LOCAL_FILE_HINT}"


def _describe_http_status(status: int | None) -> str:
    if status in (401, 403):
        return "it is gated, so accept its terms on the Hugging Face hub and run `hf auth login`"
    if status == 404:
        return "it is missing from the Hugging Face hub, or private, so check its name"
    return (
        "the Hugging Face hub is unreachable and its cache lacks it, so connect, "
        f"or {_LOCAL_FILE_HINT}"
    )


class SkipInitMode(TorchFunctionMode):
    """Context manager that replaces random initialisation, which takes seconds, with zeros.

    It also records which tensors are then copied into. timm loads a file without an error however
    few of its keys match, and does not return the missing keys.
    """

    def __init__(self) -> None:
        super().__init__()
        self._loaded_tensors: list[Tensor] = []

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _RANDOM_INIT_FUNCTIONS:
            tensor = args[0] if args else kwargs["tensor"]
            tensor.detach().zero_()
            return tensor
        if func is Tensor.copy_:
            self._loaded_tensors.append(args[0])
        return func(*args, **kwargs)

    def find_missing_keys(self, network: nn.Module) -> list[str]:
        """Return the keys of the network's float tensors that were not loaded in this context."""
        loaded = {tensor.untyped_storage().data_ptr() for tensor in self._loaded_tensors}
        return [
            key
            for key, tensor in get_float_state(network).items()
            if tensor.untyped_storage().data_ptr() not in loaded
        ]


def get_float_state(network: nn.Module) -> dict[str, Tensor]:
    """Return the state dict without its integer tensors, which are counters and index tables."""
    state_dict = network.state_dict()
    return {key: tensor for key, tensor in state_dict.items() if torch.is_floating_point(tensor)}


def require_no_missing_keys(keys: Sequence[str], source: str, model_name: str, hint: str) -> None:
    """Raise ``UserError`` if ``source`` lacks any ``keys`` of ``model_name``."""
    if keys:
        raise UserError(
            f"{source} lacks {len(keys)} of the weights of {model_name}, such as "
            f"{', '.join(keys[:_MAX_REPORTED_KEYS])}: {hint}"
        )
