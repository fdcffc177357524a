"""Reads and writes a model as safetensors and JSON files, in the Hugging Face hub's layout.

An exported directory holds no pickle, Python text, optimiser state, local path or perceptual hash.
The model in a work dir also lists its image paths, and keeps its backbone in a separate file that
successive models share.
"""

import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from torch import Tensor

from ..evaluation.functional.score import OUT_OF_FOLD, TOP_1
from ..utils.errors import UserError
from ..utils.files import write_atomically
from .metadata import ModelRecord
from .migrations import format_2
from .schema import decode_directory_record, encode_directory_record
from .stored_config import sanitize_model_config

DIRECTORY_FORMAT = 2
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
EVALUATION_FILE = "trust.safetensors"
IMAGES_FILE = "photos.json"
CARD_FILE = "README.md"
MODEL_FILES = (WEIGHTS_FILE, EVALUATION_FILE, IMAGES_FILE, CONFIG_FILE)
_BENCHMARK_DATASETS = ("CUB200", "Cars196", "Aircraft100")
_HUB_ID = re.compile(
    r"(?P<prefix>hf-hub:)?(?P<owner>\w[\w.-]*)/(?P<name>\w[\w.-]*)(@(?P<revision>\S+))?"
)


def serialize_exported_model(record: ModelRecord, weights: dict[str, Tensor]) -> dict[str, bytes]:
    """Serialise a model for other people, without anything private to its training.

    Args:
        record: Its image paths, labels and training config are omitted.
        weights: The whole state dict.

    Returns:
        The content of each of ``MODEL_FILES`` that the model needs, by file name.
    """
    metadata = record.metadata
    dataset_type = metadata.get_dataset_config()["type"]
    if dataset_type not in _BENCHMARK_DATASETS:
        dataset_type = "OwnImages"
    dataset = {"type": dataset_type, "split": "test", **(metadata.preprocessing_config or {})}
    metadata = replace(
        metadata,
        model_config=sanitize_model_config(metadata.model_config),
        training_config={"test_dataloader": {"dataset": dataset}},
        images=metadata.images.anonymize(),
    )
    return _serialize_model(replace(record, metadata=metadata), weights, {})


def serialize_work_dir_model(
    record: ModelRecord, weights: dict[str, Tensor], work_dir: Path, backbone_fingerprint: str
) -> dict[str, bytes]:
    """Serialise a model without its backbone, and write the backbone to ``work_dir`` if it is new.

    Args:
        record: What to store beside the weights.
        weights: The whole state dict.
        work_dir: The directory of the shared backbone file.
        backbone_fingerprint: The hash of the backbone's weights, which names that file.

    Returns:
        The content of each of ``MODEL_FILES`` that the model needs, by file name.
    """
    backbone_path = work_dir / f"backbone_{backbone_fingerprint}.safetensors"
    backbone_weights = {
        name: tensor.cpu().contiguous()
        for name, tensor in weights.items()
        if name.startswith("backbone.")
    }
    if not backbone_path.is_file():
        with write_atomically(backbone_path) as temporary_path:
            temporary_path.write_bytes(safetensors.torch.save(backbone_weights, {"format": "pt"}))
    other_weights = {name: weights[name] for name in weights if name not in backbone_weights}
    return _serialize_model(record, other_weights, {"backbone_file": backbone_path.name})


def _serialize_model(
    record: ModelRecord, weights: dict[str, Tensor], extra_config: dict[str, str]
) -> dict[str, bytes]:
    config, images, tensors = encode_directory_record(record)
    files = {IMAGES_FILE: json.dumps(images).encode()}
    if tensors:
        files[EVALUATION_FILE] = _serialize_tensors(tensors)
    config = {
        "library_name": "dakb_mm",
        "format": DIRECTORY_FORMAT,
        **config,
        "checksums": {name: _compute_checksum(content) for name, content in files.items()},
        "head_checksum": _compute_head_checksum(weights),
        **extra_config,
    }
    return {
        WEIGHTS_FILE: _serialize_tensors(weights),
        **files,
        CONFIG_FILE: json.dumps(config, indent=1).encode(),
    }


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _compute_head_checksum(weights: dict[str, Tensor]) -> str:
    """Hash the head's biases, which identify a model. Hashing all weights would take a second."""
    names = sorted(name for name in weights if re.fullmatch(r"head\..*bias", name))
    content = b"".join(weights[name].float().cpu().numpy().tobytes() for name in names)
    return _compute_checksum(content)


def _serialize_tensors(values: Mapping[str, Any]) -> bytes:
    tensors = {}
    for name, value in values.items():
        tensor = torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else value
        # safetensors refuses tensors that share memory.
        tensors[name] = tensor.cpu().contiguous().clone()
    return safetensors.torch.save(tensors, {"format": "pt"})


def is_model_directory(path: Path) -> bool:
    """Return whether ``path`` holds a config and a weights file."""
    return (path / CONFIG_FILE).is_file() and (path / WEIGHTS_FILE).is_file()


def is_package_weights_file(path: Path) -> bool:
    """Return whether ``path`` is the weights file of a model directory that this package wrote."""
    if path.name != WEIGHTS_FILE or not is_model_directory(path.parent):
        return False
    return b'"dakb_mm"' in path.with_name(CONFIG_FILE).read_bytes()


def read_model_directory(directory: Path) -> tuple[ModelRecord, dict[str, Tensor]]:
    """Read and validate a model directory of any released format.

    Returns:
        The model's record, and its whole state dict.
    """
    try:
        config = json.loads(_find_file(directory, CONFIG_FILE).read_text(encoding="utf-8-sig"))
        if config.get("library_name") != "dakb_mm":
            raise UserError(f"{directory} holds another library's model: give one of dakb_mm's")
        if config["format"] > DIRECTORY_FORMAT:
            raise UserError(f"a newer dakb_mm wrote {directory}: upgrade to read it")
        weights = safetensors.torch.load_file(directory / WEIGHTS_FILE)
        if config["format"] < DIRECTORY_FORMAT:
            config, images, has_tensors = format_2.migrate_directory_config(config)
        else:
            _verify_checksums(directory, config, weights)
            weights |= _read_shared_backbone(directory, config.get("backbone_file"))
            has_tensors = EVALUATION_FILE in config["checksums"]
            images = json.loads(_find_file(directory, IMAGES_FILE).read_bytes())
        tensors = _read_tensors(_find_file(directory, EVALUATION_FILE)) if has_tensors else {}
        record = decode_directory_record(config, images, tensors)
        inconsistency = _find_inconsistency(record)
    except UserError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
        raise UserError(f"{directory} is damaged ({error!r}): copy it again") from error
    if inconsistency:
        raise UserError(
            f"{directory} contradicts itself ({inconsistency}): undo that, or copy it again"
        )
    return record, weights


def _find_file(directory: Path, name: str) -> Path:
    """Also search the parent: an archived or staged model has some files in its work dir."""
    path = directory / Path(name).name
    parent_path = directory.absolute().parent / path.name
    return parent_path if parent_path.is_file() and not path.is_file() else path


def _verify_checksums(directory: Path, config: dict, weights: dict[str, Tensor]) -> None:
    mismatches = [
        name
        for name, expected in config["checksums"].items()
        if _compute_checksum(_find_file(directory, name).read_bytes()) != expected
    ]
    if config["head_checksum"] != _compute_head_checksum(weights):
        mismatches.append(WEIGHTS_FILE)
    if mismatches:
        raise UserError(
            f"{directory / mismatches[0]} is damaged or is another model's: copy it again"
        )


def _read_shared_backbone(directory: Path, name: str | None) -> dict[str, Tensor]:
    if not name:
        return {}
    path = _find_file(directory, name)
    if not path.is_file():
        raise UserError(f"{directory} needs its work dir's {name}: copy that file into it")
    return safetensors.torch.load_file(path)


def _read_tensors(path: Path) -> dict[str, Any]:
    tensors = safetensors.torch.load_file(path)
    return {name: tensor if tensor.ndim else tensor.item() for name, tensor in tensors.items()}


def _find_inconsistency(record: ModelRecord) -> str | None:
    """Validate a record against itself, since users edit ``config.json``."""
    metadata = record.metadata
    classes = metadata.classes
    output_count = (metadata.model_config.get("head") or {}).get("num_classes") or len(classes)
    counts = {len(values) for values in (metadata.class_sizes, metadata.class_values) if values}
    if counts | {output_count} != {len(classes)}:
        return f"it names {len(classes)} classes, and the network has {output_count}"
    if not all(isinstance(name, str) for name in classes):
        return "a class's name is not text"
    duplicates = [name for name, count in Counter(classes).items() if count > 1]
    if duplicates:
        return f"the class {duplicates[0]!r} is named twice"
    if not 0 < record.evaluation.temperature < math.inf:
        return f"its temperature is {record.evaluation.temperature}, and must be above 0"
    if not _has_matching_cross_validation(record):
        return f"its {EVALUATION_FILE} is another model's"
    return None


def _has_matching_cross_validation(record: ModelRecord) -> bool:
    """Compare class sizes and top-1 with ``config.json``: directory format 1 has no checksums."""
    fields = record.evaluation.cross_validation
    if not fields:
        return True
    class_sizes = fields["labels"].bincount(minlength=len(record.metadata.classes)).tolist()
    if class_sizes != (record.metadata.class_sizes or class_sizes):
        return False
    if "conservative_margins" in fields or not fields["is_scored"].any():
        return True
    is_correct = (fields["top_classes"][:, 0] == fields["labels"])[fields["is_scored"]]
    top1 = 100 * float(is_correct.double().mean())
    scores = [score for score in record.evaluation.scores if score.split == OUT_OF_FOLD]
    return all(math.isclose(score.metrics[TOP_1], top1) for score in scores)


def download_hub_model(source: str) -> Path | None:
    """Fetch ``owner/name`` or ``owner/name@revision`` from the Hugging Face hub or its cache.

    Returns:
        The cached model directory, or None if ``source`` is a local path.
    """
    match = _HUB_ID.fullmatch(source)
    if not match:
        return None
    # A mistyped local path must not be sent to the hub.
    is_local = Path(match["owner"]).exists() or match["owner"] == "work_dirs"
    if not match["prefix"] and (is_local or source.endswith((".pth", ".pt", ".onnx", ".py"))):
        return None
    repository = f"{match['owner']}/{match['name']}"
    try:
        snapshot = snapshot_download(
            repository, revision=match["revision"], allow_patterns=list(MODEL_FILES)
        )
    except Exception as error:  # The hub client and its HTTP library raise unrelated classes.
        raise UserError(
            f"{source} is not a local path, and the Hugging Face hub and its cache do not have it "
            f"({type(error).__name__}): check the name"
        ) from error
    if not is_model_directory(Path(snapshot)):
        raise UserError(f"{source} on the Hugging Face hub is not a dakb_mm model")
    return Path(snapshot)
