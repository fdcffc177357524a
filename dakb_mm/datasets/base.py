"""The base class of this package's datasets, and accessors that accept any MMPretrain dataset."""

import logging
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from mmengine.logging import print_log
from mmpretrain.datasets import BaseDataset

from ..images import SPLITS, Exclusion, ImageRecord, ImageTable, format_exclusions, split_holdout
from ..utils.errors import UserError, require_choice
from .summary import describe_table
from .transforms import replace_image_loader


class EmptySplitError(UserError):
    """The data has no images for the requested split."""


class IndexedDataset(BaseDataset):
    """One split of a dataset that is indexed by a ``ImageTable``.

    A subclass implements ``read_table``.

    Args:
        data_root: The directory or annotation file to read.
        split: ``'train'``, ``'val'`` or ``'test'``. It has no default, so that no config evaluates
            on the training images by omission.
        holdout: If the data has no validation split, the fraction of each class to move from
            ``'train'`` to ``'val'``. Give both datasets the same value.
        holdout_seed: The seed that selects the held-out images.
        decoding: ``'draft'`` decodes a large image at no higher resolution than the pipeline
            needs, and ``'full'`` at full resolution. Their pixels differ slightly. The suffix
            ``'-srgb'`` applies an embedded colour profile.
        seen_images: Supplied by the runner: the images that the model has been trained on, which
            therefore cannot validate it.
        table: Supplied by the runner: the table that another split has read, so that the data is
            read once and each file is inspected once.
        **kwargs: Arguments of MMPretrain's ``BaseDataset``, such as ``pipeline``.

    Attributes:
        table: The records of all splits.
        left_out: The records that are excluded from this split, each with the reason.
    """

    def __init__(
        self,
        data_root: str | None,
        split: str,
        holdout: float = 0.0,
        holdout_seed: int = 0,
        decoding: str = "draft-srgb",
        seen_images: Sequence[ImageRecord] = (),
        table: ImageTable | None = None,
        **kwargs: Any,
    ) -> None:
        require_choice("split", split, SPLITS)
        if not data_root:
            raise UserError("no data: give --data-root, or set each dataset's data_root")
        self.split = split
        self.holdout = holdout
        self.holdout_seed = holdout_seed
        self.decoding = decoding
        self.seen_images = seen_images
        self.table = table or self.read_table(Path(data_root).expanduser())
        self.left_out: list[Exclusion] = []
        # By default, BaseDataset silently samples another image when a transform fails.
        kwargs.setdefault("max_refetch", 0)
        super().__init__(ann_file="", data_root=str(data_root), **kwargs)
        self.pipeline.transforms = replace_image_loader(self.pipeline.transforms, decoding)

    @classmethod
    def get_model_kwargs(
        cls, seen_images: Sequence[ImageRecord], model_classes: Sequence[str] | None
    ) -> dict[str, Any]:
        """Return the constructor arguments through which this class depends on a trained model."""
        return {"seen_images": seen_images}

    def read_table(self, root: Path) -> ImageTable:
        """Read the records of all splits from ``root``."""
        raise NotImplementedError

    def select_records(self) -> tuple[list[ImageRecord], list[Exclusion]]:
        """Return the records of this split, and those that are excluded from it."""
        return self._select_split(self.table.splits.get("train", [])), []

    def _select_split(self, training_records: list[ImageRecord]) -> list[ImageRecord]:
        """Return this split's records, after any hold-out is taken from ``training_records``."""
        if self.holdout and "val" not in self.table.splits and self.split != "test":
            remaining, held_out = split_holdout(
                training_records, self.holdout, self.holdout_seed, self.seen_images
            )
            return remaining if self.split == "train" else held_out
        return training_records if self.split == "train" else self.table.splits.get(self.split, [])

    def load_data_list(self) -> list[dict]:
        self._metainfo["classes"] = self.table.classes
        records, self.left_out = self.select_records()
        if self.left_out:
            lines = map(_escape_control_characters, format_exclusions(self.left_out))
            print_log("\n".join(lines), "current", logging.WARNING)
        if not records:
            advice = "check the data root"
            if self.split == "val":
                advice = "hold some out with --holdout 0.2 (a class needs two different images)"
            raise EmptySplitError(f"{self.table.root} has no {self.split} images: {advice}")
        class_indices = {name: index for index, name in enumerate(self._metainfo["classes"])}
        return [
            {"img_path": record.name, "gt_label": class_indices[record.label]} for record in records
        ]

    @property
    def layout(self) -> list[str]:
        """Printable lines that describe how the data was read."""
        return list(map(_escape_control_characters, describe_table(self.table)))

    @property
    def available_splits(self) -> set[str]:
        """The splits that the data defines, not counting a hold-out."""
        return set(self.table.splits)


def _escape_control_characters(line: str) -> str:
    """Escape the characters that a terminal would interpret."""
    return line if line.isprintable() else repr(line)[1:-1]


def get_image_records(dataset: Any) -> list[ImageRecord]:
    """Return the image record of each sample of a dataset.

    The records are cached on the dataset, so that each file is inspected once.

    Args:
        dataset: Any dataset, including MMPretrain's and wrappers such as ``RepeatDataset``.

    Returns:
        The records in sample order, or an empty list unless every sample is a local file.
    """
    if not hasattr(dataset, "get_data_info"):
        return []
    class_names = get_class_names(dataset)
    inner = dataset
    while hasattr(inner, "dataset"):
        inner = inner.dataset
    if "_record_cache" not in vars(inner):
        known = inner.table.rows if isinstance(inner, IndexedDataset) else []
        inner._record_cache = {(record.path, record.label): record for record in known}
    records = []
    for sample in map(dataset.get_data_info, range(len(dataset))):
        path = str(sample.get("img_path") or "")
        if not path or "://" in path:
            return []
        index = sample.get("gt_label")
        if isinstance(index, list | tuple) and len(index) == 1:
            (index,) = index
        label = None
        if isinstance(index, Integral):
            label = class_names[int(index)] if 0 <= int(index) < len(class_names) else str(index)
        records.append(inner._record_cache.setdefault((path, label), ImageRecord(path, label)))
    return records


def get_class_names(dataset: Any) -> tuple[str, ...]:
    """Return the class names of any dataset in label order, or ``()`` if it has none."""
    return tuple(map(str, getattr(dataset, "metainfo", {}).get("classes") or ()))


def get_data_directory(data_root: str | Path) -> Path:
    """Return ``data_root`` as an absolute directory: the parent, if it is an annotation file."""
    path = Path(data_root).expanduser().resolve()
    return path.parent if path.is_file() else path


def get_data_name(data_root: str | Path) -> str:
    """Return the name of the directory ``data_root``, or the stem if it is an annotation file."""
    path = Path(data_root).expanduser().resolve()
    return path.stem if path.is_file() else path.name
