"""Streams predictions to CSV or JSON, in memory that does not grow with their number."""

import csv
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

from ...apis.predictor import Prediction
from ...utils.files import escape_formula

PredictionRows = Iterable[tuple[str, Prediction]]


def write_predictions_csv(rows: PredictionRows, file: TextIO, top_k: int, directory: Path) -> None:
    """Write one CSV row for each image.

    Args:
        rows: Each image's path and prediction.
        file: A text file opened with ``newline=""``.
        top_k: The number of classes in each prediction.
        directory: The directory of the final file. Training resolves relative paths against it,
            so the paths are made absolute unless it is the working directory.
    """
    file.write("\ufeff")  # Without a byte order mark, Excel misreads non-ASCII text.
    top_columns = [
        f"{name}_{rank + 1}" for rank in range(top_k) for name in ("class", "probability")
    ]
    writer = csv.writer(file)
    base_directory = "" if directory.samefile(".") else str(Path.cwd())
    for index, (input_path, prediction) in enumerate(rows):
        if index == 0:
            header = ["path", *top_columns, "error", "unfamiliar"]
            writer.writerow([*header, "decision"] if prediction.decision else header)
        # pathlib is too slow for this loop.
        path = os.path.join(base_directory, os.path.expanduser(input_path))  # noqa: PTH111, PTH118
        if escape_formula(path).lstrip() != path:
            path = f"./{path}"  # Still a valid path, but a spreadsheet sees no formula in it.
        top_values = []
        for name, probability in prediction.top.items():
            top_values += [escape_formula(name), f"{probability:.6f}"]
        top_values = top_values or [""] * len(top_columns)
        ood_flag = {True: "true", False: "false", None: ""}[prediction.unfamiliar]
        values = [path, *top_values, escape_formula(prediction.error or ""), ood_flag]
        writer.writerow([*values, prediction.decision] if prediction.decision else values)


def write_predictions_json(rows: PredictionRows, file: TextIO) -> None:
    """Write a JSON array with one object on each line.

    Args:
        rows: Each image's path and prediction.
        file: A text file.
    """
    file.write("[")
    for index, (path, prediction) in enumerate(rows):
        entry: dict[str, object] = {
            "path": path,
            "top": [
                {"class": name, "probability": value} for name, value in prediction.top.items()
            ],
            "error": prediction.error,
            "unfamiliar": prediction.unfamiliar,
        }
        if prediction.decision:
            entry["decision"] = prediction.decision
        file.write((",\n" if index else "\n") + json.dumps(entry, ensure_ascii=False))
    file.write("\n]\n")
