"""The dataset of a user's images, and the detection of its layout."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.logging import print_log
from mmpretrain.registry import DATASETS

from ...images import Exclusion, ImageRecord, ImageTable
from ...images.splitting import exclude_evaluation_images, exclude_seen_images
from ...utils.errors import UserError
from ..aircraft import is_aircraft, read_aircraft
from ..annotations import ParsedLayout
from ..base import EmptySplitError, IndexedDataset
from ..cars import is_annotated_cars, read_cars, require_car_labels
from ..class_directories import (
    CLASS_LEVELS,
    NoClassDirectoriesError,
    is_unlabelled_pool,
    parse_class_directories,
    unwrap_directory,
)
from ..cub import is_cub, read_cub
from ..file_tree import Directory, get_parent, scan_directory
from ..names import is_annotation_name, is_storage_name, match_sibling_splits
from .annotation_store import AnnotationStore
from .columns import find_label_columns
from .image_finder import ImageFinder
from .table_layout import find_annotation_tables, merge_with_tables, parse_tables
from .table_parser import AnnotationTable, read_annotation_table

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar")
_BENCHMARK_READERS = {"cub": read_cub, "aircraft": read_aircraft, "cars": read_cars}
# The value of --label-column that ignores the labels of all directories and tables.
_NO_LABELS = "none"
_POOL_DESCRIPTION = "a pool of unlabelled images"


@DATASETS.register_module()
class OwnImages(IndexedDataset):
    """A dataset of class directories or annotation tables. The classes come from the data.

    Training excludes duplicates of validation and test images, and images of their groups. The
    ``'test'`` split is the data's test images, or failing that its validation images, or failing
    that the hold-out; the attribute ``split`` is then ``'val'``.

    Args:
        data_root: A directory or an annotation table.
        split: ``'train'``, ``'val'`` or ``'test'``.
        holdout: The fraction of each class to validate on, if the data has no validation split.
        label_column: Selects the labels where the data is ambiguous: see ``read_image_table``.
        model_classes: Supplied by the runner, to test a model: labels then index these classes,
            and ``seen_images`` are excluded. Data with no splits is evaluated as ``'new'``.
        **kwargs: Arguments of ``IndexedDataset``.
    """

    # This runner sets num_classes from the data, and supplies seen_images.
    runner_type = "FineGrainedRunner"

    def __init__(
        self,
        data_root: str | None,
        split: str,
        holdout: float = 0.2,
        label_column: str | None = None,
        model_classes: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        self.label_column = label_column
        self._model_classes = model_classes
        super().__init__(data_root, split, holdout, **kwargs)

    @classmethod
    def get_model_kwargs(
        cls, seen_images: Sequence[ImageRecord], model_classes: Sequence[str] | None
    ) -> dict[str, Any]:
        return {"seen_images": seen_images, "model_classes": model_classes}

    def read_table(self, root: Path) -> ImageTable:
        return read_image_table(root, self.label_column)

    def select_records(self) -> tuple[list[ImageRecord], list[Exclusion]]:
        if self._model_classes and self.split == "test":
            return self._select_for_model(tuple(self._model_classes))
        table = self.table
        splits = table.splits
        if self.split == "test" and "test" not in splits:
            self.split = "val"
        if self.split != "train" and self.split in splits:
            return exclude_seen_images(splits[self.split], self.seen_images)

        if len(table.classes) < 2:
            raise UserError(
                f"{table.root} has only the class {table.classes[0]!r}: training needs two or more"
            )
        training_records, excluded = exclude_evaluation_images(table)
        if self.split != "train":
            return self._select_split(training_records), []
        missing = set(table.classes).difference(record.label for record in training_records)
        if missing:
            warning = f"No training images for {len(missing)} class(es), like {min(missing)!r}."
            print_log(warning, "current", logging.WARNING)
        return self._select_split(training_records), excluded

    def _select_for_model(
        self, classes: tuple[str, ...]
    ) -> tuple[list[ImageRecord], list[Exclusion]]:
        root = self.table.root
        splits = self.table.splits
        split = next(name for name in ("test", "val", "train") if name in splits)
        self.split = "new" if split == "train" else split
        unknown = {str(record.label) for record in splits[split]} - set(classes)
        if unknown:
            raise UserError(
                f"the model has no class {min(unknown)!r}: rename or remove it in {root}"
            )
        unseen, excluded = exclude_seen_images(splits[split], self.seen_images)
        if not unseen:
            raise EmptySplitError(f"the model was trained on every image in {root}: test on others")
        self._metainfo["classes"] = classes
        return unseen, excluded


def read_image_table(root: Path, label_column: str | None = None) -> ImageTable:
    """Read a data root in any supported layout, and apply its annotation store.

    Args:
        root: An annotation table, a benchmark, or a directory of class directories or tables.
        label_column: A column name or number, ``'one-hot'``, ``'outer'``, ``'inner'`` or
            ``'none'``. If it is None, the labels are detected, and ambiguity is a ``UserError``.

    Returns:
        The table of all images, with at least one class.
    """
    store = AnnotationStore(root)
    table = store.apply_to(read_source_table(root, label_column, store.path.is_file()))
    if not table.classes:
        raise UserError(f"no image in {root} has a label yet: run `dakb label` on it")
    return table


def read_source_table(root: Path, label_column: str | None, allow_unlabelled: bool) -> ImageTable:
    """Read a data root as ``read_image_table`` does, but without its annotation store.

    Args:
        root: See ``read_image_table``.
        label_column: See ``read_image_table``.
        allow_unlabelled: Whether to accept a directory of images that has no labels.

    Returns:
        The table of all images.
    """
    store = AnnotationStore(root)
    if root == store.path:
        root = store.directory
    if root.is_file():
        table = _read_table_file(root, label_column)
    elif root.is_dir():
        table = _read_directory(root, label_column, allow_unlabelled)
    else:
        raise UserError(f"{root} does not exist: give --data-root a directory or a CSV file")
    table.unsupported_files = [path for path in table.unsupported_files if Path(path) != store.path]
    return table


def detect_benchmark(root: Path) -> str | None:
    """Return ``'cub'``, ``'aircraft'`` or ``'cars'`` if ``root`` holds that benchmark."""
    if is_cub(root):
        return "cub"
    if is_aircraft(root) or is_aircraft(root / "data"):
        return "aircraft"
    return "cars" if is_annotated_cars(root) else None


def _read_table_file(path: Path, label_column: str | None) -> ImageTable:
    if path.suffix.lower() in _ARCHIVE_SUFFIXES:
        raise UserError(f"{path} is an archive: unpack it, and give the directory as --data-root")
    image_root = path.parent
    # The images of meta/train.txt are beside meta/, even if meta/ itself holds masks.
    if is_annotation_name(path.parent.resolve().name):
        image_root = Path(os.path.normpath(path.parent / ".."))
    finder = ImageFinder(image_root, lambda: scan_directory(image_root, should_enter=_is_readable))
    table = read_annotation_table(path, finder)
    if table is None:
        raise UserError(
            f"{path} has no path and label columns, or its images are not in {image_root}: save it "
            "as CSV in UTF-8, starting with the line path,label"
        )
    if table.is_predictions and "label" not in table.canonical_names:
        raise UserError(f"{path} holds predictions, not labels: add a column named label")
    layout = parse_tables([table], finder, label_column)
    if not layout.has_labels:
        raise _make_no_labels_error(table, label_column)
    layout.root = path.parent
    if finder.has_searched:
        return layout.to_image_table(finder.get_tree())
    # The table may be in a home directory, so only the directories that it names are listed.
    parents = sorted({get_parent(annotation.path) for annotation in layout.annotations})
    children = [
        scan_directory(parent, should_enter=lambda _: False)
        for parent in map(Path, parents)
        if _is_readable(parent)
    ]
    return layout.to_image_table(Directory(path.parent, children=children))


def _is_readable(directory: Path) -> bool:
    return os.access(directory, os.R_OK | os.X_OK) and directory.is_dir()


def _read_directory(root: Path, label_column: str | None, allow_unlabelled: bool) -> ImageTable:
    benchmark = detect_benchmark(root)
    if benchmark:
        if label_column is not None:
            raise UserError(f"{root} is a benchmark with labels of its own: drop --label-column")
        return _BENCHMARK_READERS[benchmark](root)
    finder = ImageFinder(root, lambda: scan_directory(root))
    if label_column is None:
        layout = _detect_layout(finder, allow_unlabelled)
    else:
        layout = _parse_selected_layout(finder, label_column)
    return layout.to_image_table(finder.get_tree())


def _parse_selected_layout(finder: ImageFinder, label_column: str) -> ParsedLayout:
    if label_column == _NO_LABELS:
        return ParsedLayout(finder.root, [], _POOL_DESCRIPTION)
    tables = find_annotation_tables(finder)
    if label_column in CLASS_LEVELS:
        directory_layout = parse_class_directories(finder.get_tree(), label_column)
        return merge_with_tables(directory_layout, tables, finder, label_column)
    if not tables:
        raise UserError(f"{finder.root} has no table with {label_column!r}: drop --label-column")
    layout = parse_tables(tables, finder, label_column)
    if not layout.has_labels:
        raise _make_no_labels_error(tables[0], label_column)
    return layout


def _detect_layout(finder: ImageFinder, allow_unlabelled: bool) -> ParsedLayout:
    """Prefer class directories, unless they fail to parse or their names are unlike classes."""
    tree = finder.get_tree()
    tables = find_annotation_tables(finder)
    try:
        directory_layout = parse_class_directories(tree)
    except UserError as error:
        layout = parse_tables(tables, finder, None)
        if layout.has_labels:
            return layout
        if allow_unlabelled and is_unlabelled_pool(tree):
            layout.description = _POOL_DESCRIPTION
            return layout
        require_car_labels(unwrap_directory(tree).path)
        if tables and isinstance(error, NoClassDirectoriesError):
            raise _make_no_labels_error(tables[0], None) from error
        raise
    names = {annotation.label for annotation in directory_layout.annotations}
    unlikely_names = {*filter(is_storage_name, names), *match_sibling_splits(names)}
    if len(names) < 2 or 2 * len(unlikely_names) >= len(names):
        layout = parse_tables(tables, finder, None)
        if layout.has_labels:
            return layout
    return merge_with_tables(directory_layout, tables, finder, None) if tables else directory_layout


def _make_no_labels_error(table: AnnotationTable, label_column: str | None) -> UserError:
    others = [repr(title) for index, title in enumerate(table.titles) if index != table.path_index]
    advice = "add a column named label"
    if others:
        advice = f"give --label-column one of {', '.join(others)}"
    if label_column is not None:
        return UserError(f"{table.path} has no column {label_column!r} with labels: {advice}")
    if table.row_count and find_label_columns(table):
        return UserError(f"{table.locate_row(0)}: the label is empty, like all below: fill them in")
    return UserError(f"{table.path} has no column of labels: {advice}")
