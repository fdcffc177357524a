"""Summarises a model for ``dakb info``, and exports it as a directory with a model card."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ..checkpoints import ModelRecord, WorkDir
from ..checkpoints.model_directory import (
    CARD_FILE,
    CONFIG_FILE,
    EVALUATION_FILE,
    MODEL_FILES,
    serialize_exported_model,
)
from ..checkpoints.stored_config import sanitize_model_config
from ..evaluation.multi_label import describe_model_calibration
from ..models.config import list_branches
from ..utils.errors import UserError
from ..utils.files import OutputManifest, escape_markdown
from .predictor import Predictor
from .testing import score_model

_CARD_HEADER = """\
---
library_name: dakb_mm
pipeline_tag: image-classification
---

# An image classifier for {class_count} classes

With dakb_mm installed, give this directory, or its id on the hub, as MODEL:

```bash
dakb predict MODEL new_photos/
```

It includes its backbones' pretrained weights, which have their own terms."""


def summarize_model(record: ModelRecord) -> dict[str, list[str]]:
    """Describe a model from its record alone, without building it.

    Returns:
        The lines under each heading.
    """
    metadata = record.metadata
    evaluation = record.evaluation
    steps = [
        f"{step['type']} {step.get('scale') or step.get('crop_size') or ''}".strip()
        for step in (metadata.preprocessing_config or {}).get("pipeline", ())
        if step["type"] not in ("LoadImageFromFile", "PackInputs")
    ]
    classes = list(metadata.class_names)
    if metadata.class_sizes:
        pairs = zip(classes, metadata.class_sizes, strict=True)
        classes = [f"{name} ({size} images)" for name, size in pairs]
    image_count = (
        sum(metadata.class_sizes) or len(metadata.images.train) or "an unrecorded number of"
    )
    method = f"{record.state.completed_steps} {record.state.step_unit}(s)"
    if evaluation.cross_validation:
        method = "A closed-form fit"
    scores = [score.format_line() for score in evaluation.scores]
    marks = "marks" if evaluation.ood_detector else "cannot mark"
    return {
        "Model": [
            *map(_describe_branch, list_branches(metadata.model_config)),
            f"Preprocessing: {', then '.join(steps)}",
        ],
        "Training": [
            f"{method} on {image_count} images of {len(classes)} classes.",
            *record.state.warnings,
        ],
        "Accuracy": [
            *(scores or ["None is on record: measure it with dakb test."]),
            describe_model_calibration(record),
            f"It {marks} images that are unfamiliar to it (out of distribution).",
        ],
        "Classes": classes,
    }


def _describe_branch(config: dict[str, Any]) -> str:
    neck = config.get("neck")
    necks = neck if isinstance(neck, list | tuple) else [neck]
    modules = [config.get("backbone"), *necks, config.get("head")]
    names = [
        item.get("model_name") or item.get("type") for item in modules if isinstance(item, dict)
    ]
    return ", ".join(filter(None, names))


def export_model_directory(
    predictor: Predictor, directory: str | Path, outputs: OutputManifest
) -> None:
    """Export a trained model, scoring it first if it has no score on record."""
    record = predictor.record
    if not record.evaluation.scores:
        with contextlib.suppress(UserError, OSError):  # Its images may no longer exist.
            evaluation = replace(record.evaluation, scores=[score_model(predictor).score])
            record = replace(record, evaluation=evaluation)
    write_model_directory(record, predictor.network.state_dict(), directory, outputs)


def write_model_directory(
    record: ModelRecord, weights: dict[str, Tensor], directory: str | Path, outputs: OutputManifest
) -> None:
    """Write a model's files and its card, replacing only files that ``outputs`` allows."""
    directory = Path(directory).expanduser()
    if WorkDir(directory).has_run:
        raise UserError(f"{directory} is a work dir: give the exported model its own directory")
    outputs.require_replaceable(*(directory / name for name in (CARD_FILE, *MODEL_FILES)))
    if directory.exists() and not directory.is_dir():
        raise UserError(f"{directory} is a file: give a directory, or a name that ends in .onnx")
    files = {CARD_FILE: _format_card(record), **serialize_exported_model(record, weights)}
    # Remove the config first and write it last, so that an interruption never mixes two models.
    for name in (CONFIG_FILE, EVALUATION_FILE):
        (directory / name).unlink(missing_ok=True)
    for name, content in files.items():
        with outputs.write_file(directory / name) as temporary_path:
            temporary_path.write_bytes(content)


def _format_card(record: ModelRecord) -> bytes:
    model_config = sanitize_model_config(record.metadata.model_config)
    record = replace(record, metadata=replace(record.metadata, model_config=model_config))
    lines = [_CARD_HEADER.format(class_count=len(record.metadata.class_names))]
    for heading, items in summarize_model(record).items():
        lines += ["", f"## {heading}", "", *(f"- {escape_markdown(item)}" for item in items)]
    return "\n".join([*lines, ""]).encode("utf-8", "backslashreplace")
