"""Derives per-class metrics, label-error candidates and notes from a cross-validation result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..checkpoints import ModelMetadata, ModelRecord, WorkDir
from ..checkpoints.work_dir import CLASS_ACCURACY_FILE, LABEL_ERRORS_FILE
from ..evaluation.functional.intervals import Estimate
from ..evaluation.multi_label import describe_model_calibration
from ..fit import CrossValidationResult
from ..images import ImageSource
from ..utils.files import format_csv
from .closed_form import get_cross_validation

_WEAKEST_CLASS_COUNT = 5
_MIN_SAMPLE_SIZE = 30
_MIN_SAMPLE_SIZE_PER_CLASS = 3
_ADD_IMAGES = "add images of other specimens or scenes"


class LabelErrorCandidate(NamedTuple):
    """A training image whose out-of-fold prediction contradicts its label.

    Attributes:
        position: Its index among the training images.
        source: Its path or image object, if that is known.
        given, suggested: Its label, and the predicted one.
        given_probability, suggested_probability: Their out-of-fold probabilities.
    """

    position: int
    source: ImageSource | None
    given: Any
    suggested: Any
    given_probability: float
    suggested_probability: float


class ClassMetrics(NamedTuple):
    """The cross-validated metrics of one class.

    Attributes:
        photos: Its training image count.
        independent_photos: Their effective sample size.
        accuracy: A fraction, or None if it could not be measured.
    """

    photos: int
    independent_photos: float
    accuracy: Estimate | None


def find_label_errors(record: ModelRecord, labels: Sequence[Any]) -> list[LabelErrorCandidate]:
    """Return the label-error candidates, most likely first. ``labels`` name the classes."""
    result = get_cross_validation(record.evaluation)
    if result is None:
        return []
    images = record.metadata.images.train
    label_probability = result.label_probability
    confidence = result.confidence
    candidates = []
    for index in result.find_label_errors().tolist():
        source = None
        if images and images[index].label:  # An exported model keeps no paths or labels.
            source = images[index].path or images[index].source
        candidate = LabelErrorCandidate(
            position=index,
            source=source,
            given=labels[int(result.labels[index])],
            suggested=labels[int(result.top_classes[index, 0])],
            given_probability=round(float(label_probability[index]), 4),
            suggested_probability=round(float(confidence[index]), 4),
        )
        candidates.append(candidate)
    return candidates


def compute_class_metrics(record: ModelRecord) -> list[ClassMetrics]:
    """Return the metrics of each class, in the model's order."""
    result = get_cross_validation(record.evaluation)
    class_sizes = record.metadata.class_sizes or [0] * len(record.metadata.class_names)
    metrics = []
    for label, size in enumerate(class_sizes):
        estimate = result.estimate_accuracy(label) if result else None
        sample_size = result.compute_effective_sample_size(label) if result else 0.0
        metrics.append(
            ClassMetrics(size, sample_size, estimate.to_fraction() if estimate else None)
        )
    return metrics


def write_diagnostic_tables(record: ModelRecord, run_dir: WorkDir) -> list[str]:
    """Write the two CSV files of a closed-form fit, and return a note that names them."""
    if not record.evaluation.cross_validation:
        return []
    classes = record.metadata.class_names
    header = ("path", "given", "suggested", "given_probability", "suggested_probability")
    error_rows = [candidate[1:] for candidate in find_label_errors(record, classes)]
    run_dir.write_text_file(LABEL_ERRORS_FILE, format_csv([header, *error_rows]))

    class_rows: list[tuple] = [("class", "photos", "independent_photos", "accuracy", "low", "high")]
    for name, metrics in zip(classes, compute_class_metrics(record), strict=True):
        accuracy: list[Any] = ["", "", ""]
        if metrics.accuracy:
            accuracy = [round(100 * value, 1) for value in metrics.accuracy]
        class_rows.append((name, metrics.photos, round(metrics.independent_photos, 1), *accuracy))
    run_dir.write_text_file(CLASS_ACCURACY_FILE, format_csv(class_rows))
    return [
        f"Every class is in {CLASS_ACCURACY_FILE}, and {len(error_rows)} image(s) whose label may "
        f"be wrong are in {LABEL_ERRORS_FILE}, beside the model."
    ]


def describe_diagnostics(record: ModelRecord) -> list[str]:
    """Return the notes to show beside a model's accuracy."""
    calibration = describe_model_calibration(record)
    result = get_cross_validation(record.evaluation)
    if result is None:
        return [calibration]
    if not result.is_counted.any():
        reason = _describe_missing_score(result, record.metadata)
        return [f"The accuracy to expect is not known, since {reason}.", calibration]
    classes = record.metadata.class_names
    return [
        *_describe_sample_size(result, classes),
        *_describe_zero_shot_prior(result),
        *_describe_weakest_classes(result, classes),
        calibration,
    ]


def _describe_missing_score(result: CrossValidationResult, metadata: ModelMetadata) -> str:
    if not metadata.images.is_complete:
        return "this started from a model that does not record its training images"
    if result.is_scored.any():
        return "no labelled image was drawn at random"
    if metadata.images.inherited:
        return "this started from a model that was trained on these images"
    return f"no image could be held out: {_ADD_IMAGES}"


def _describe_sample_size(result: CrossValidationResult, classes: Sequence[str]) -> list[str]:
    lines = []
    image_count = len(result.labels)
    group_count = len(result.correlated_groups.unique())
    if result.has_correlated_leakage:
        lines.append(
            "Most classes look like repeats of one image, so the accuracy on other specimens or "
            "scenes cannot be measured."
        )
    elif group_count < image_count:
        lines.append(
            f"The {image_count} images make {group_count} groups of duplicates, bursts or similar "
            "scenes, and each group was held out together."
        )
    unscorable = result.unscorable_classes
    if unscorable:
        lines.append(
            f"No accuracy can be measured for {len(unscorable)} class(es), like "
            f"{classes[unscorable[0]]!r}, with only one independent image: {_ADD_IMAGES}."
        )
    sample_size = result.compute_effective_sample_size()
    class_count = len(result.labels[result.is_counted].unique())
    if sample_size < max(_MIN_SAMPLE_SIZE, _MIN_SAMPLE_SIZE_PER_CLASS * class_count):
        lines.append(
            f"The accuracy rests on only {sample_size:.0f} independent images, which is too few "
            f"for a reliable estimate: {_ADD_IMAGES}."
        )
    return lines


def _describe_zero_shot_prior(result: CrossValidationResult) -> list[str]:
    if result.top1_without_zero_shot is None:
        return []
    if not result.zero_shot_weight:
        return ["The class names told the model nothing that the images did not, and are unused."]
    top1 = 100 * float(result.is_correct[result.is_scored].double().mean())
    return [
        "The class names made the model more confident of the correct classes. Cross-validated "
        f"top-1 is {top1:.1f} with them, and {result.top1_without_zero_shot:.1f} without."
    ]


def _describe_weakest_classes(result: CrossValidationResult, classes: Sequence[str]) -> list[str]:
    estimates = [(result.estimate_accuracy(label), name) for label, name in enumerate(classes)]
    ranked = sorted((estimate, name) for estimate, name in estimates if estimate)
    weakest = ranked[:_WEAKEST_CLASS_COUNT]
    subject = "each class" if len(classes) == len(weakest) else "the weakest classes"
    lines = [f"Cross-validated accuracy (%) of {subject}, with 95% intervals:"]
    for (value, low, high), name in weakest:
        lines.append(f"  {name}: {value:.0f} ({low:.0f} to {high:.0f})")
    return lines
