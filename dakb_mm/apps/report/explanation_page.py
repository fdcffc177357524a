"""``dakb explain``: writes an explanation figure for each image, and an index page."""

import hashlib
import os
from pathlib import Path

from tqdm import tqdm

from ...apis.explain import explain
from ...apis.predictor import Predictor
from ...images import UnusableImageError
from ...utils.files import OutputManifest
from ...visualization.panels import draw_explanation
from .rendering import render_page

INDEX_FILE_NAME = "explanations.html"


def write_explanations(
    predictor: Predictor,
    paths: list[str],
    output_directory: str | Path,
    force: bool = False,
    channels: bool = False,
) -> list[str]:
    """Write a PNG file that explains the prediction for each image, and a page that lists them.

    Args:
        predictor: The model.
        paths: The image files.
        output_directory: The directory to write to.
        force: Whether to overwrite files that this command did not write.
        channels: Whether to draw the strongest channels too.

    Returns:
        An error message for each image that could not be read.
    """
    directory = Path(output_directory).expanduser()
    names = [_get_figure_name(Path(path)) for path in paths]
    outputs = OutputManifest("explain", force)
    outputs.require_replaceable(directory / INDEX_FILE_NAME, *(directory / name for name in names))
    entries = []
    errors = []
    with outputs.write_file(directory / INDEX_FILE_NAME) as index_path:
        progress = tqdm(paths, desc="Explaining", unit="image", delay=2, leave=False)
        for path, name in zip(progress, names, strict=True):
            try:
                explanation = explain(predictor, path, channels)
            except UnusableImageError as error:
                errors.append(f"{path}: {error}")
                continue
            with outputs.write_file(directory / name) as figure_path:
                draw_explanation(explanation).save(figure_path, "PNG")
            entries.append(
                {
                    "path": path,
                    "figure_name": name,
                    "top": explanation.prediction.top,
                    "is_ood": explanation.prediction.unfamiliar,
                    "neighbours": [(item.path, item.class_name) for item in explanation.neighbours],
                }
            )
        caveats = " ".join(predictor.warnings)
        render_page(INDEX_FILE_NAME, index_path, entries=entries, errors=errors, caveats=caveats)
    return errors


def _get_figure_name(image_path: Path) -> str:
    """Append a hash of the path, so that the name collides with no other figure and no input."""
    stem = os.fsencode(image_path.stem)[:100].decode(errors="ignore")
    return f"{stem}-{hashlib.sha256(os.fsencode(image_path.absolute())).hexdigest()[:8]}.png"
