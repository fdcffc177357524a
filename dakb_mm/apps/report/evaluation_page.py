"""``dakb report``: evaluates a model, and writes the result as one HTML page."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from ...apis.explain import explain
from ...apis.predictor import Predictor
from ...apis.testing import ScoredImages, score_model
from ...evaluation.functional.calibration import compute_calibration_error
from ...evaluation.functional.intervals import compute_precision_at_hits
from ...evaluation.functional.score import OUT_OF_FOLD
from ...images import decode_image
from ...models.contract import require_single_label
from ...utils.files import write_atomically
from ...visualization import charts
from ...visualization.panels import Canvas, encode_jpeg
from .rendering import render_page
from .summary import compute_class_metrics, compute_confusions, summarize_evaluation

_TARGET_PRECISIONS = (0.9, 0.95, 0.98, 0.99)
# With more classes than this, the confusion matrix scrolls and gets an overview chart.
_MAX_VISIBLE_CLASSES = 30
_MAX_EXAMPLES = 12
_THUMBNAIL_SIZE = 320
_THUMBNAIL_QUALITY = 85


class _Example(NamedTuple):
    """An image on the page. ``top_classes`` has the predicted class, then the labelled one."""

    name: Path
    jpegs: list[bytes]
    top_classes: list[tuple[str, float]]


def write_report(predictor: Predictor, out: str | Path, **data_kwargs: Any) -> ScoredImages:
    """Evaluate a model, and write a self-contained HTML report.

    Args:
        predictor: The model.
        out: The HTML file to write.
        **data_kwargs: ``data_root`` and ``label_column``, which select the images to evaluate.

    Returns:
        The evaluation result.
    """
    require_single_label(predictor.network, "the report", "use `dakb test` for its metrics")
    with write_atomically(out, (".html", ".htm")) as temporary_path:
        scored = score_model(predictor, **data_kwargs)
        labels = scored.labels
        graph = predictor.inference_model
        probabilities = graph.compute_probabilities(scored.logits.double()).numpy()
        predicted = probabilities.argmax(1)
        confidence = probabilities.max(1)
        is_correct = predicted == labels
        class_metrics = compute_class_metrics(predictor.classes, labels, predicted)
        temperatures = [1.0] if graph.temperature == 1 else [1.0, graph.temperature]
        calibration_errors = [
            compute_calibration_error(scored.logits, torch.from_numpy(labels), temperature)
            for temperature in temperatures
        ]
        confusion = compute_confusions(predictor.classes, labels, predicted)
        class_count = len(confusion["names"])
        confusion_chart = None
        if class_count > _MAX_VISIBLE_CLASSES:
            confusion_chart = charts.plot_confusion_matrix(confusion["fractions"], class_count)
        # The final model was trained on the cross-validated images, so its class activation maps
        # would not explain the out-of-fold errors.
        misclassified = []
        if scored.score.split != OUT_OF_FOLD:
            misclassified = _list_misclassified(predictor, scored.paths, probabilities, labels)
        render_page(
            "report.html",
            temporary_path,
            model=Path(*predictor.path.absolute().parts[-2:]),
            summary=summarize_evaluation(scored, class_metrics, confidence, is_correct),
            subject=scored.score.describe_images(),
            class_metrics=class_metrics,
            accuracies=scored.accuracies,
            caveats=" ".join(predictor.warnings),
            calibration_errors=calibration_errors,
            reliability_chart=charts.plot_reliability(confidence, is_correct),
            training_chart=_plot_training_history(predictor),
            confusion=confusion,
            confusion_chart=confusion_chart,
            misclassified=misclassified,
            label_errors=_list_label_errors(predictor),
            coverages=_list_coverages(predictor),
            **_build_precision_recall_section(predictor.classes, probabilities, labels),
        )
    return scored


def _plot_training_history(predictor: Predictor) -> bytes | None:
    if not predictor.losses:
        return None
    top1_by_epoch = predictor.record.state.top1_by_epoch
    return charts.plot_training_curves(predictor.losses, predictor.steps_per_epoch, top1_by_epoch)


def _list_coverages(predictor: Predictor) -> list[tuple[float, float, int]]:
    """Return each target precision, its coverage, and the number of labels that it requires."""
    result = predictor.cross_validation
    if result is None or result.conservative_margins is None:
        return []
    rules = [predictor.acceptance(precision) for precision in _TARGET_PRECISIONS]
    return [(rule.precision, rule.coverage, rule.required_sample_size) for rule in rules]


def _build_precision_recall_section(
    classes: tuple[str, ...], probabilities: np.ndarray, labels: np.ndarray
) -> dict[str, Any]:
    """Return the chart, the mAP, and a legend of the weakest classes, to be rendered as HTML."""
    curves = {
        label: compute_precision_at_hits(probabilities[:, label], labels == label)
        for label in set(labels)
    }
    order = sorted(curves, key=lambda label: curves[label].mean())
    return {
        "mean_average_precision": 100 * np.mean([curve.mean() for curve in curves.values()]),
        "precision_recall_chart": charts.plot_precision_recall([curves[label] for label in order]),
        "legend": [
            (colour, classes[label], 100 * curves[label].mean())
            for colour, label in zip(charts.CLASS_COLOURS, order, strict=False)
        ],
    }


def _list_misclassified(
    predictor: Predictor, paths: list[str], probabilities: np.ndarray, labels: np.ndarray
) -> list[_Example]:
    """Return the misclassified images with the highest confidence."""
    errors = np.flatnonzero(probabilities.argmax(1) != labels)
    examples = []
    for index in errors[np.argsort(-probabilities[errors].max(1))][:_MAX_EXAMPLES]:
        explanation = explain(predictor, paths[index])
        canvas = Canvas(explanation, _THUMBNAIL_SIZE)
        top_classes = [
            (predictor.classes[label], probabilities[index, label])
            for label in (probabilities[index].argmax(), labels[index])
        ]
        images = [canvas.draw_input(), canvas.draw_heat_map(explanation.class_activation)]
        examples.append(_build_example(paths[index], images, top_classes))
    return examples


def _list_label_errors(predictor: Predictor) -> list[_Example]:
    """Return the most probable label errors among the training images that are still on disk."""
    result = predictor.cross_validation
    if result is None:
        return []
    rows = result.find_label_errors().tolist()
    candidates = ((row, predictor.record.metadata.images.find_training_file(row)) for row in rows)
    existing = ((row, path) for row, path in candidates if path)
    examples = []
    for row, path in itertools.islice(existing, _MAX_EXAMPLES):
        top_classes = [
            (predictor.classes[int(result.top_classes[row, 0])], float(result.confidence[row])),
            (predictor.classes[int(result.labels[row])], float(result.label_probability[row])),
        ]
        image = Image.fromarray(decode_image(path, _THUMBNAIL_SIZE))
        thumbnail = ImageOps.contain(image, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
        examples.append(_build_example(path, [thumbnail], top_classes))
    return examples


def _build_example(
    path: str, images: list[Image.Image], top_classes: list[tuple[str, float]]
) -> _Example:
    # Reports are shared, so omit the directories above the class directory.
    name = Path(*Path(path).parts[-2:])
    return _Example(name, [encode_jpeg(image, _THUMBNAIL_QUALITY) for image in images], top_classes)
