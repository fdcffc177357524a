"""Immutable records of a model: its metadata, its training state and its evaluation result.

``schema`` maps these fields to the stored keys.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..evaluation.functional.calibration import Calibration
from ..evaluation.functional.score import Score
from ..images import ImageIdentity, ImageRecord, find_originals

# The sections of a config that testing and resuming are compared with.
TRAINING_CONFIG_KEYS = (
    "train_dataloader",
    "val_dataloader",
    "test_dataloader",
    "train_cfg",
    "optim_wrapper",
    "param_scheduler",
    "auto_scale_lr",
    "randomness",
)


def get_dataset_config(config: Any, split: str) -> Any:
    """Return the dataset config of a split's loader, unwrapping wrappers such as ``RepeatDataset``.

    Args:
        config: A whole config, or its ``TRAINING_CONFIG_KEYS`` sections.
        split: ``'train'``, ``'val'`` or ``'test'``.

    Returns:
        The innermost dataset config, or None if the split has no loader.
    """
    dataset = config.get(f"{split}_dataloader")
    while dataset and "dataset" in dataset:
        dataset = dataset["dataset"]
    return dataset or None


@dataclass(frozen=True)
class TrainingImages:
    """Lists the images that a model was trained and validated on.

    Each record keeps the identity that its image had at training time, even if the file changes.

    Attributes:
        train: The run's training images.
        val: The run's validation images.
        inherited: The training images of the checkpoint that the run was initialised from.
        root: The data directory.
        is_complete: False if the weights may have been trained on unlisted images too.
    """

    train: Sequence[ImageRecord] = ()
    val: Sequence[ImageRecord] = ()
    inherited: Sequence[ImageRecord] = ()
    root: str = ""
    is_complete: bool = False

    @property
    def seen(self) -> list[ImageRecord]:
        """Every image that the weights were trained on, in this run or an earlier one."""
        return [*self.train, *self.inherited]

    def get_relative_path(self, image: ImageRecord) -> str:
        """Return the path relative to ``root``: absolute if outside it, empty if there is none."""
        if not image.path:
            return ""
        path = Path(image.path).absolute()
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def relocate(self, directory: Path | None) -> "TrainingImages":
        """Return a copy with its paths below ``directory``, if ``root`` no longer exists."""
        if directory is None or not self.root or Path(self.root).is_dir():
            return self

        def relocate_image(image: ImageRecord) -> ImageRecord:
            if not image.path:
                return image
            return replace(image, source=str(directory / self.get_relative_path(image)))

        return self._map_images(relocate_image, root=str(directory))

    def anonymize(self) -> "TrainingImages":
        """Return a copy that keeps only digests: no path, label or perceptual hash."""

        def anonymize_image(image: ImageRecord) -> ImageRecord:
            identity = ImageIdentity(image.identity.digest, pixels=image.identity.pixels)
            return ImageRecord("", recorded=identity)

        return self._map_images(anonymize_image, root="")

    def _map_images(
        self, transform: Callable[[ImageRecord], ImageRecord], root: str
    ) -> "TrainingImages":
        return replace(
            self,
            train=[transform(image) for image in self.train],
            val=[transform(image) for image in self.val],
            inherited=[transform(image) for image in self.inherited],
            root=root,
        )

    def find_training_file(self, index: int) -> str | None:
        """Return the path of training image ``index``, if that file still holds the same image."""
        if index >= len(self.train):
            return None
        image = self.train[index]
        if not image.path or not Path(image.path).is_file():
            return None
        (original,) = find_originals([ImageRecord(image.path)], [image])
        return image.path if original else None


@dataclass(frozen=True)
class ModelMetadata:
    """Defines a model: its architecture, its training config, its classes and its data.

    Attributes:
        model_config: The model's config, with every default, the mean and the std resolved.
        training_config: The ``TRAINING_CONFIG_KEYS`` sections, with our datasets' defaults.
        classes: The class names. Empty if the dataset has none.
        class_values: The original labels, if they were integers.
        class_sizes: The training image count of each class. Empty if unknown.
        images: The training and validation images.
    """

    model_config: dict[str, Any] = field(default_factory=dict)
    training_config: dict[str, Any] = field(default_factory=dict)
    classes: tuple[str, ...] = ()
    class_values: Sequence[Any] = ()
    class_sizes: Sequence[int] = ()
    images: TrainingImages = field(default_factory=TrainingImages)

    def replace_images(self, images: TrainingImages) -> "ModelMetadata":
        """Return a copy with these images, and ``class_sizes`` counted from their labels."""
        counts = Counter(image.label for image in images.train)
        class_sizes = []
        if counts and counts.keys() <= set(self.class_names):
            class_sizes = [counts[name] for name in self.class_names]
        return replace(self, images=images, class_sizes=class_sizes)

    def get_dataset_config(self, split: str = "test") -> Any:
        """Return the dataset config of ``split``, or else the validation dataset's."""
        config = self.training_config
        return get_dataset_config(config, split) or get_dataset_config(config, "val")

    @property
    def class_names(self) -> tuple[str, ...]:
        """The class names or, if the dataset has none, the class indices as text."""
        class_count = (self.model_config.get("head") or {}).get("num_classes") or 0
        return self.classes or tuple(map(str, range(class_count)))

    @property
    def preprocessing_config(self) -> dict[str, Any] | None:
        """The arguments of ``Preprocessing``, or None without a test or validation pipeline."""
        dataset = self.get_dataset_config()
        if not dataset or "pipeline" not in dataset:
            return None
        return {"pipeline": dataset["pipeline"], "decoding": dataset.get("decoding", "full")}


@dataclass(frozen=True)
class TrainingState:
    """Records the progress of a training run.

    Attributes:
        completed_steps: The epochs or iterations that the weights were trained for.
        planned_steps: The epochs or iterations of the whole run.
        step_unit: ``'epoch'`` or ``'iteration'``.
        is_finished: Whether this is the run's final model.
        stage: The stage whose optimiser state the checkpoint holds.
        top1_by_epoch: The validation curve.
        training_seconds: The elapsed time, excluding the extraction of shared feature maps.
    """

    completed_steps: int = 0
    planned_steps: int = 0
    step_unit: str = "epoch"
    is_finished: bool = False
    stage: int = 2
    top1_by_epoch: Mapping[int, float] = field(default_factory=dict)
    training_seconds: float = 0.0

    @property
    def warnings(self) -> list[str]:
        """One line if the run is unfinished, and otherwise none."""
        if self.is_finished or self.completed_steps >= self.planned_steps:
            return []
        return [
            f"This model is unfinished: it is from {self.step_unit} {self.completed_steps} of "
            f"{self.planned_steps}. To finish it, train again with --resume."
        ]


@dataclass(frozen=True)
class EvaluationResult:
    """Records what was measured on a model's weights.

    ``fit/`` is above this package, so its two results are held as mappings of their fields.

    Attributes:
        calibration: None if the model was not calibrated.
        cross_validation: The fields of ``fit.CrossValidationResult``. None unless the classifier
            is the unchanged result of a closed-form fit.
        ood_detector: The fields of ``fit.OODDetector``, if the model has one.
        scores: The out-of-fold, validation and test scores that exist, in that order.
    """

    calibration: Calibration | None = None
    cross_validation: Mapping[str, Any] | None = None
    ood_detector: Mapping[str, Any] | None = None
    scores: Sequence[Score] = ()

    @property
    def temperature(self) -> float:
        """The divisor of the logits: 1 if the model is uncalibrated."""
        return self.calibration.temperature if self.calibration else 1.0


@dataclass(frozen=True)
class ModelRecord:
    """Groups everything that is stored beside a model's weights."""

    metadata: ModelMetadata = field(default_factory=ModelMetadata)
    state: TrainingState = field(default_factory=TrainingState)
    evaluation: EvaluationResult = field(default_factory=EvaluationResult)
