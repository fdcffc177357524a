"""Maps the stored keys of the current format to the fields of a ``ModelRecord``.

In each table the key is stored and must never change, and the value is a field that may be renamed.
A stored key that no table lists is ignored on reading. Outside this module, only the migrations
know stored keys.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..evaluation.functional.calibration import Calibration
from ..evaluation.functional.score import Score
from ..images import ImageIdentity, ImageRecord, inspect_images
from .metadata import EvaluationResult, ModelMetadata, ModelRecord, TrainingImages, TrainingState

FORMAT = 3
# The entry of a checkpoint's ``meta`` that holds the record.
META_KEY = "dakb_mm"

TRAINING_STATE_FIELDS = {
    "done": "completed_steps",
    "planned": "planned_steps",
    "unit": "step_unit",
    "finished": "is_finished",
    "stage": "stage",
    "top1_by_epoch": "top1_by_epoch",
    "training_seconds": "training_seconds",
}
CALIBRATION_FIELDS = {
    "temperature": "temperature",
    "images": "sample_count",
    "error_before": "error_before",
    "error_after": "error_after",
    "reason": "reason",
    "left_out": "is_out_of_fold",
}
SCORE_FIELDS = {
    "split": "split",
    "images": "image_count",
    "metrics": "metrics",
    "learnt": "training_overlap",
    "independent": "effective_sample_size",
    "kept_look_alikes": "has_correlated_leakage",
    "intervals": "intervals",
    "leading": "primary_metric",
}
CROSS_VALIDATION_FIELDS = {
    "penalty": "penalty",
    "scale": "logit_scale",
    "labels": "labels",
    "groups": "fold_ids",
    "repeats": "correlated_groups",
    "top_classes": "top_classes",
    "top_logits": "top_logits",
    "own_logits": "label_logits",
    "log_sum_exp": "log_sum_exp",
    "is_scored": "is_scored",
    "is_typical": "is_randomly_sampled",
    "is_confirmed": "is_confirmed",
    "hopeful_classes": "optimistic_classes",
    "cautious_classes": "conservative_classes",
    "cautious_margins": "conservative_margins",
    "log_prior": "log_prior",
    "name_weight": "zero_shot_weight",
    "top1_without_names": "top1_without_zero_shot",
}
OOD_DETECTOR_FIELDS = {
    "signs": "signs",
    "centre": "center",
    "codes": "codes",
    "steps": "scales",
    "means": "means",
    "deviations": "deviations",
    "threshold": "threshold",
}
# In a model directory's tensor file, this prefix separates the OOD detector from the rest.
_OOD_DETECTOR_PREFIX = "gallery."


def get_format(meta: Mapping[str, Any]) -> int:
    """Return the format version of a checkpoint's ``meta``. A stock runner's checkpoint has 1."""
    return meta[META_KEY]["format"] if META_KEY in meta else 1


def encode_record(record: ModelRecord) -> dict[str, Any]:
    """Convert a record to the plain data of a checkpoint's ``meta[META_KEY]``."""
    metadata = record.metadata
    evaluation = record.evaluation
    return {
        "format": FORMAT,
        "model": metadata.model_config,
        "recipe": metadata.training_config,
        "classes": metadata.classes,
        "class_values": list(metadata.class_values),
        "class_sizes": list(metadata.class_sizes),
        "calibration": encode_calibration(evaluation.calibration),
        "trust": _encode_optional(evaluation.cross_validation, CROSS_VALIDATION_FIELDS),
        "gallery": _encode_optional(evaluation.ood_detector, OOD_DETECTOR_FIELDS),
        "scores": [_encode_fields(vars(score), SCORE_FIELDS) for score in evaluation.scores],
        "photos": _encode_images(metadata.images),
        "progress": _encode_fields(vars(record.state), TRAINING_STATE_FIELDS),
    }


def decode_record(stored: Mapping[str, Any]) -> ModelRecord:
    """Convert stored data of the current format to a record."""
    metadata = ModelMetadata(
        model_config=stored["model"],
        training_config=stored["recipe"],
        classes=tuple(stored["classes"]),
        class_values=stored.get("class_values", []),
        class_sizes=stored.get("class_sizes", []),
        images=_decode_images(stored["photos"]),
    )
    evaluation = EvaluationResult(
        calibration=decode_calibration(stored.get("calibration")),
        cross_validation=_decode_fields(stored.get("trust"), CROSS_VALIDATION_FIELDS) or None,
        ood_detector=_decode_fields(stored.get("gallery"), OOD_DETECTOR_FIELDS) or None,
        scores=[Score(**_decode_fields(score, SCORE_FIELDS)) for score in stored.get("scores", ())],
    )
    state = TrainingState(**_decode_fields(stored["progress"], TRAINING_STATE_FIELDS))
    return ModelRecord(metadata, state, evaluation)


def encode_calibration(calibration: Calibration | None) -> dict[str, Any] | None:
    """Convert a calibration to its stored keys, which an ONNX file's metadata has too."""
    if calibration is None:
        return None
    stored = _encode_fields(vars(calibration), CALIBRATION_FIELDS)
    return {key: value for key, value in stored.items() if value is not None and value is not False}


def decode_calibration(stored: Mapping[str, Any] | None) -> Calibration | None:
    """Convert a stored calibration, whose keys are the same in every format."""
    return Calibration(**_decode_fields(stored, CALIBRATION_FIELDS)) if stored else None


def encode_directory_record(record: ModelRecord) -> tuple[dict, dict, dict]:
    """Split a record into the parts that a model directory keeps in separate files.

    Returns:
        The entries of ``config.json``, the image lists, and a flat mapping of tensors and floats.
    """
    config = encode_record(record)
    del config["format"]  # A model directory has its own format number.
    config["classes"] = record.metadata.class_names
    images = config.pop("photos")
    tensors = config.pop("trust") or {}
    for key, value in (config.pop("gallery") or {}).items():
        tensors[_OOD_DETECTOR_PREFIX + key] = value
    return config, images, tensors


def decode_directory_record(config: Mapping, images: Mapping, tensors: Mapping) -> ModelRecord:
    """Join the parts from ``encode_directory_record``, restoring the types that JSON lacks."""
    cross_validation = {}
    ood_detector = {}
    for key, value in tensors.items():
        if key.startswith(_OOD_DETECTOR_PREFIX):
            ood_detector[key.removeprefix(_OOD_DETECTOR_PREFIX)] = value
        else:
            cross_validation[key] = value
    record = decode_record(
        {
            **config,
            "model": _restore_tuples(config["model"]),
            "recipe": _restore_tuples(config["recipe"]),
            "photos": images,
            "trust": cross_validation,
            "gallery": ood_detector,
        }
    )
    curve = {int(epoch): top1 for epoch, top1 in record.state.top1_by_epoch.items()}
    return replace(record, state=replace(record.state, top1_by_epoch=curve))


def format_split_file(images: TrainingImages) -> str:
    """Return the text of a work dir's ``split.json``, which lists both sides of a hold-out."""
    content = {
        "root": images.root,
        "train": [images.get_relative_path(image) for image in images.train],
        "val": [images.get_relative_path(image) for image in images.val],
    }
    return json.dumps(content, ensure_ascii=False, indent=1)


def _encode_fields(values: Mapping[str, Any], fields: Mapping[str, str]) -> dict[str, Any]:
    return {key: values[name] for key, name in fields.items()}


def _decode_fields(stored: Mapping[str, Any] | None, fields: Mapping[str, str]) -> dict[str, Any]:
    return {fields[key]: value for key, value in (stored or {}).items() if key in fields}


def _encode_optional(
    values: Mapping[str, Any] | None, fields: Mapping[str, str]
) -> dict[str, Any] | None:
    """Omit the fields that are None, since safetensors cannot hold them."""
    if not values:
        return None
    return {key: values[name] for key, name in fields.items() if values.get(name) is not None}


def _encode_images(images: TrainingImages) -> dict[str, Any]:
    def encode_rows(records: Sequence[ImageRecord]) -> list[list]:
        return [
            [images.get_relative_path(image), image.label, image.group, list(identity)]
            for image, identity in zip(records, inspect_images(records), strict=True)
        ]

    return {
        "trained": encode_rows(images.train),
        "validated": encode_rows(images.val),
        "inherited": encode_rows(images.inherited),
        "root": images.root,
        "is_complete": images.is_complete,
    }


def _decode_images(stored: Mapping[str, Any]) -> TrainingImages:
    def decode_row(path: str, label: str | None, group: str, identity: list[str]) -> ImageRecord:
        source = str(Path(stored["root"], path)) if path else ""
        recorded = ImageIdentity(*identity) if identity else None
        return ImageRecord(source, label, group=group, recorded=recorded)

    return TrainingImages(
        train=[decode_row(*row) for row in stored["trained"]],
        val=[decode_row(*row) for row in stored["validated"]],
        inherited=[decode_row(*row) for row in stored["inherited"]],
        root=stored["root"],
        is_complete=stored.get("is_complete", False),
    )


def _restore_tuples(config: Any) -> Any:
    """Convert lists of numbers to tuples, which MMPretrain's modules require for sizes."""
    if isinstance(config, dict):
        return {key: _restore_tuples(value) for key, value in config.items()}
    if not isinstance(config, list):
        return config
    if config and all(isinstance(value, int | float) for value in config):
        return tuple(config)
    return [_restore_tuples(value) for value in config]
