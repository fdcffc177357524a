"""Builds and validates a run's datasets, and compares them with those of an earlier run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import DefaultScope
from mmpretrain.models import ClsHead
from mmpretrain.registry import MODELS

from ..checkpoints import ModelMetadata, TrainingImages, get_dataset_config, read_checkpoint
from ..datasets.base import (
    EmptySplitError,
    IndexedDataset,
    get_class_names,
    get_data_directory,
    get_image_records,
)
from ..datasets.builder import build_dataset, is_indexed_dataset
from ..evaluation.multi_label import is_multi_label_config, is_multi_label_dataset
from ..images import ImageRecord, find_originals, require_decodable_images
from ..utils.errors import UserError
from ..utils.registry import flatten_config, get_registered_class
from .config import get_classifier_config

# Inspecting every image of a stock dataset the size of ImageNet would take most of an hour.
MAX_RECORDED_IMAGES = 250_000
_SINGLE_LABEL_METRICS = ("Accuracy", "MeanClassAccuracy", "SingleLabelMetric", "ConfusionMatrix")
_START_NEW_RUN = "undo that, or start a new run without `resume`"


def build_training_datasets(cfg: Config, seen: Sequence[ImageRecord]) -> dict[str, Any]:
    """Build the training dataset, and the validation and separate test datasets that exist.

    Args:
        cfg: The normalised config.
        seen: The images that the initial weights were trained on, which must not be scored.

    Returns:
        The datasets by split.
    """
    tables: dict = {}
    datasets = {"train": build_dataset(cfg.train_dataloader.dataset, seen, tables=tables)}
    val_config = get_dataset_config(cfg, "val") or {}
    if val_config:
        try:
            datasets["val"] = build_dataset(cfg.val_dataloader.dataset, seen, tables=tables)
        except EmptySplitError:
            if val_config.get("holdout") != 0:  # With no hold-out, every image is for training.
                raise
    is_test_ours = is_indexed_dataset(get_dataset_config(cfg, "test"))
    if has_split(datasets["train"], "test") and is_test_ours and val_config.get("split") != "test":
        datasets["test"] = build_dataset(cfg.test_dataloader.dataset, seen, tables=tables)
    if is_multi_label_dataset(datasets["train"]):
        _require_multi_label_config(cfg)
    return datasets


def _require_multi_label_config(cfg: Config) -> None:
    """Raise ``UserError`` if the head or a metric assumes one label for each image."""
    classifier = get_classifier_config(cfg)
    head_cls = get_registered_class((classifier.get("head") or {}).get("type", ClsHead), MODELS)
    if issubclass(head_cls or object, ClsHead) and not is_multi_label_config(classifier):
        raise UserError(
            "the data is multi-label, and the head predicts one label: give one of our heads "
            "loss=dict(type='CrossEntropyLoss', use_sigmoid=True), or use MultiLabelLinearClsHead"
        )
    for name in ("val_evaluator", "test_evaluator"):
        for key, value in flatten_config(cfg.get(name), name):
            if key.endswith(".type") and value in _SINGLE_LABEL_METRICS:
                raise UserError(
                    f"the data is multi-label, and {value} needs one label for each image: "
                    f"set {name}=[dict(type='AveragePrecision'), dict(type='MultiLabelMetric')]"
                )


def has_split(dataset: Any, split: str) -> bool:
    """Return whether this is one of our datasets, and its data defines ``split`` itself."""
    return isinstance(dataset, IndexedDataset) and split in dataset.available_splits


def infer_class_count(cfg: Config) -> None:
    """Resolve ``num_classes=None``, for a script that builds the model before it has a plan."""
    if (get_classifier_config(cfg).get("head") or {}).get("num_classes", 0) is not None:
        return
    record = read_checkpoint(cfg.load_from).record if cfg.get("load_from") else None
    dataset_config = get_dataset_config(cfg, "train")
    if record and not (dataset_config and dataset_config.get("data_root")):
        set_class_count(cfg, len(record.metadata.class_names))
    elif dataset_config:
        with DefaultScope.overwrite_default_scope("mmpretrain"):
            set_class_count(cfg, len(get_class_names(build_dataset(dataset_config))))


def set_class_count(cfg: Config, class_count: int) -> None:
    """Set the head's ``num_classes`` if it is None, and make the data preprocessor's match."""
    classifier = get_classifier_config(cfg)
    head = classifier.get("head") or {}
    if class_count and head.get("num_classes", 0) is None:
        head["num_classes"] = class_count
    # A stock config has ImageNet's class count here too, for Mixup's targets.
    for preprocessor in (cfg.get("data_preprocessor"), classifier.get("data_preprocessor")):
        if preprocessor and "num_classes" in preprocessor and head.get("num_classes"):
            preprocessor["num_classes"] = head["num_classes"]


def validate_datasets(datasets: dict[str, Any], model_config: dict) -> None:
    """Check the class count, that no validation image is a training image, and every image file."""
    num_classes = (model_config.get("head") or {}).get("num_classes")
    for split, dataset in datasets.items():
        class_count = len(get_class_names(dataset))
        if class_count and num_classes is not None and class_count != num_classes:
            raise UserError(
                f"the head has {num_classes} classes and the {split} data has {class_count}: "
                f"set model.head.num_classes={class_count}"
            )
    images = {split: get_image_records(dataset) for split, dataset in datasets.items()}
    train_paths = {image.path for image in images.get("train", ())}
    overlap = train_paths & {image.path for image in images.get("val", ())}
    if overlap:
        raise UserError(
            f"{len(overlap)} validation images are training images too: give both datasets the "
            "same holdout and holdout_seed, and split='val' to the second"
        )
    require_decodable_images([image for split in images.values() for image in split])


def describe_datasets(datasets: dict[str, Any]) -> str:
    """Describe how the data was read, and the size of each split."""
    lines = []
    if isinstance(datasets.get("train"), IndexedDataset) and datasets["train"].layout:
        lines = ["How the data was read:", *datasets["train"].layout]
    counts = ", ".join(f"{len(dataset)} for {split}" for split, dataset in datasets.items())
    return "\n".join([*lines, f"Images: {counts}."])


def get_data_root(config: Any, split: str) -> Path | None:
    """Return the data directory of a split, if the config names one."""
    root = (get_dataset_config(config, split) or {}).get("data_root")
    return get_data_directory(root) if root else None


def list_training_images(cfg: Config, datasets: dict[str, Any]) -> TrainingImages:
    """List the images that train and validate the model, unless a stock dataset is too large."""
    path = Path((get_dataset_config(cfg, "train") or {}).get("data_root") or ".").expanduser()
    root = str((path.parent if path.is_file() else path).absolute())
    # A dataset wrapper may repeat images.
    train = list(dict.fromkeys(get_image_records(datasets["train"])))
    is_inspected = cfg.train_cfg.get("direct_fit") or isinstance(datasets["train"], IndexedDataset)
    if not train or not (is_inspected or len(train) <= MAX_RECORDED_IMAGES):
        return TrainingImages(root=root)
    has_val_split = getattr(datasets.get("val"), "split", None) == "val"
    val = get_image_records(datasets["val"]) if has_val_split else []
    return TrainingImages(train, val, root=root, is_complete=True)


def require_same_classes(stored: ModelMetadata, classes: tuple[str, ...]) -> None:
    """Raise ``UserError`` if a resumed run's classes differ from the checkpoint's."""
    if not stored.classes or not classes or stored.classes == classes:
        return
    added = set(classes) - set(stored.classes)
    removed = set(stored.classes) - set(classes)
    change = "in their order"
    if added:
        change = f"{min(added)!r} is new"
    elif removed:
        change = f"{min(removed)!r} is gone"
    raise UserError(f"the classes have changed since the checkpoint ({change}): {_START_NEW_RUN}")


def require_same_training_images(stored: TrainingImages, current: TrainingImages) -> None:
    """Raise ``UserError`` if a resumed run's images or labels differ from the checkpoint's."""
    if not stored.train or not current.train:
        return
    matches = find_originals(stored.train, current.train)
    # A duplicate of a training image that was held out by mistake may join the training split.
    if not all(matches) or not all(find_originals(current.train, stored.seen)):
        raise UserError(f"the training images have changed since the checkpoint: {_START_NEW_RUN}")
    labelled = {(image.identity.digest, image.label) for image in current.train}
    for image, match in zip(stored.train, matches, strict=True):
        is_unchanged = (image.identity.digest, image.label) in labelled
        has_same_label = match is not None and match.label == image.label
        if image.label is not None and not (is_unchanged or has_same_label):
            raise UserError(
                f"training images have changed class since the checkpoint: {_START_NEW_RUN}"
            )


def is_different_data(earlier: ModelMetadata, current: ModelMetadata) -> bool:
    """Return whether two runs use different data, and not the same images moved or extended."""
    root = earlier.images.root or get_data_root(earlier.training_config, "train")
    if not root or Path(root).resolve() == Path(current.images.root).resolve():
        return False
    if not earlier.images.train or not current.images.train:
        return earlier.classes != current.classes
    overlap = sum(map(bool, find_originals(current.images.train, earlier.images.seen)))
    return 2 * overlap < min(len(current.images.train), len(earlier.images.train))
