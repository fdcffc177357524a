"""Finds the annotation tables of a data root, and merges them into one annotation per image."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from ...images import SPLITS
from ...utils.errors import UserError
from ..annotations import Annotation, ParsedLayout
from ..class_directories import CLASS_LEVELS, unwrap_directory
from ..file_tree import Directory, get_parent, is_image_name, make_path_normalizer
from ..names import (
    UNLABELLED,
    canonicalize_name,
    find_split_in_name,
    is_annotation_name,
    is_storage_name,
    match_sibling_splits,
    normalize_class_name,
    parse_split_name,
)
from . import annotation_store
from .columns import (
    ONE_HOT,
    assign_roles,
    factorize_values,
    find_label_columns,
    reject_control_characters,
)
from .image_finder import ImageFinder
from .table_parser import (
    SAMPLE_ROW_COUNT,
    AnnotationTable,
    is_file,
    read_annotation_table,
    read_sample_values,
)

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".json")
_SUBMISSION_PATTERN = re.compile(r".*submi(?:ssion|t).*|samplesub")
_PLACEHOLDER_LABELS = {"-1", "unknown", "none", "test", "tbd"}
# Tables are merged in this order of their file_split.
_SPLIT_ORDER = ("train", "", "val", "test")


def find_annotation_tables(finder: ImageFinder) -> list[AnnotationTable]:
    """Return the annotation tables in the conventional locations below ``finder.root``."""
    tree = finder.get_tree()
    tables = []
    for path in map(Path, _iter_table_paths(tree, unwrap_directory(tree).path)):
        is_submission = _SUBMISSION_PATTERN.fullmatch(canonicalize_name(path.stem))
        if path.name == annotation_store.FILE_NAME or is_submission or _is_sidecar(path, finder):
            continue
        table = read_annotation_table(path, finder) if is_file(path) else None
        if table and not table.is_predictions and not _is_class_list(table):
            tables.append(table)
    return tables


def _iter_table_paths(directory: Directory, unwrapped_root: Path) -> Iterator[str]:
    yield from (path for path in directory.other_paths if path.lower().endswith(_TABLE_SUFFIXES))
    children = directory.children + directory.imageless_children
    splits = match_sibling_splits(child.name for child in children)
    for child in children:
        name = child.name
        is_wrapper = unwrapped_root.is_relative_to(child.path) or directory.children == [child]
        if is_wrapper or name in splits or is_storage_name(name) or is_annotation_name(name):
            yield from _iter_table_paths(child, unwrapped_root)


def _is_sidecar(path: Path, finder: ImageFinder) -> bool:
    """Return whether a file is named after one image, as captions and boxes are."""
    has_image = path.suffix.lower() in (".txt", ".json") and finder.has_image(path.stem)
    return has_image and not parse_split_name(path.stem) and not is_annotation_name(path.stem)


def _is_class_list(table: AnnotationTable) -> bool:
    """Detect a list of class ids, which may equal image ids, by the unique names beside them."""
    is_numbered = table.row_count > 0 and all(map(str.isdecimal, table.references))
    is_list = len(table.columns) == 2 or "class" in table.path.stem.lower()
    text_columns = (values for values in table.columns if not any(map(str.isdecimal, values)))
    has_unique_names = any(len(set(values)) == len(values) for values in text_columns)
    return is_numbered and is_list and has_unique_names and not table.file_split


def parse_tables(
    tables: list[AnnotationTable],
    finder: ImageFinder,
    label_column: str | None,
    directory_classes: Collection[str] = (),
) -> ParsedLayout:
    """Merge annotation tables, any of which may lack labels. A conflict is a ``UserError``.

    Args:
        tables: The parsed files.
        finder: The images that they refer to.
        label_column: See ``assign_roles``.
        directory_classes: The names of the class directories beside the tables.

    Returns:
        One annotation for each listed image.
    """
    selected = _select_tables(tables, label_column, directory_classes)
    labelled = [table for table in selected if "label" in table.roles]
    normalize_path = make_path_normalizer()
    merged: dict[str, Annotation] = {}
    first_sources: dict[str, Path] = {}
    for table in selected:
        # A single labelled table is all of the data, unless it is part of a larger layout.
        is_standalone = len(tables) == 1 and table.path.parent == finder.root
        is_only_source = selected == labelled == [table] and not directory_classes
        is_all_data = is_only_source and (is_standalone or table.file_split == "train")
        annotations = _create_annotations(table, finder, "" if is_all_data else table.file_split)
        if table in labelled[1:]:
            _require_real_labels(table, labelled[: labelled.index(table)])
        for row_index, annotation in enumerate(annotations):
            key = normalize_path(annotation.path)
            previous = merged.setdefault(key, annotation)
            source = first_sources.setdefault(key, table.path)
            fields = list(zip(previous, annotation, strict=True))
            if any(old and new and old != new for old, new in fields[1:]):  # Paths may differ.
                raise _make_conflict_error(table, row_index, source)
            merged[key] = Annotation(*(old or new for old, new in fields))
    annotations = list(merged.values())
    listing = " and ".join(_describe_columns(table, finder.root) for table in selected)
    description = f"the tables {listing}" if len(selected) > 1 else f"the table {listing}"
    with_splits = None if directory_classes else _infer_directory_splits(annotations, finder.root)
    if with_splits:
        annotations = with_splits
        description += ", with the splits of the images' directories"
    paths = [table.path for table in selected]
    return ParsedLayout(finder.root, _clear_placeholder_labels(annotations), description, paths)


def _select_tables(
    tables: list[AnnotationTable], label_column: str | None, directory_classes: Collection[str]
) -> list[AnnotationTable]:
    """Assign the column roles, and keep the tables that state a label, split or group."""

    def rank_table(table: AnnotationTable) -> tuple[int, bool]:
        return _SPLIT_ORDER.index(table.file_split), not find_label_columns(table)

    selected: list[AnnotationTable] = []
    for table in sorted(tables, key=rank_table):
        needs_labels = label_column not in CLASS_LEVELS
        if needs_labels and table.error:
            raise UserError(table.error)
        if not table.row_count:
            if needs_labels and table.file_split not in ("val", "test"):
                raise UserError(f"{table.path} lists no images: add a line for each")
            continue
        if label_column is None:
            _reject_foreign_keys(table)
        table = assign_roles(table, label_column, directory_classes)
        if selected and needs_labels and "label" not in table.roles and find_label_columns(table):
            raise UserError(
                f"{table.path} has no column {label_column!r}: give its label column that name"
            )
        if table.roles or table.file_split:
            if table.error:
                raise UserError(table.error)
            selected.append(table)
        # The first table with labels determines the label column of all.
        label_column = table.label_title or None
    return selected


def _reject_foreign_keys(table: AnnotationTable) -> None:
    """Raise ``UserError`` if a table lacks a label column and another table refers to its rows."""
    if find_label_columns(table):
        return
    other_paths = sorted(filter(is_file, set(table.path.parent.glob("*.[ct]sv")) - {table.path}))
    for index, values in enumerate(table.columns):
        keys = set(values)
        if index == table.path_index or len(keys) < max(2, len(values)):
            continue
        for other_path in other_paths:
            other_values = read_sample_values(other_path)
            has_name = table.column_names[index] in other_values
            has_keys = 2 * len(keys & other_values) > min(len(keys), SAMPLE_ROW_COUNT)
            if has_name and has_keys and not any(map(is_image_name, other_values)):
                raise UserError(
                    f"the labels of {table.path} may be in {other_path}: join the two on column "
                    f"{table.titles[index]!r} into one table of path and label"
                )


def _create_annotations(
    table: AnnotationTable, finder: ImageFinder, default_split: str
) -> list[Annotation]:
    """Validate each row of a table with roles, and convert it to an annotation."""
    references = table.references
    labels = table.get_values("label")
    splits = table.get_values("split")
    groups = table.get_values("group")
    has_suffixes = 2 * sum(map(is_image_name, references)) > len(references)
    annotations = []
    for index, path in enumerate(_resolve_paths(table, finder)):
        reference = references[index]
        reject_control_characters(table, references, reference)
        if not reference or ("split" in table.roles and labels[index] and not splits[index]):
            role = "split" if reference else "path"
            raise UserError(
                f"{table.locate_row(index)}: the {role} is empty: fill it in or delete the line"
            )
        # A labelled id may belong to a missing image. Any other value may be text, like 'Total'.
        may_be_text = "label" in table.roles and (has_suffixes or not labels[index])
        if may_be_text and not is_image_name(path) and not is_file(Path(path)):
            raise UserError(
                f"{table.locate_row(index)}: {reference!r} names no image: correct or delete the "
                "line"
            )
        split = splits[index] or default_split
        if split == UNLABELLED:
            annotations.append(Annotation(path, "", "", groups[index]))
        else:
            annotations.append(Annotation(path, labels[index], split, groups[index]))
    return annotations


def _resolve_paths(table: AnnotationTable, finder: ImageFinder) -> list[str]:
    """Return each row's image: relative to the table if it exists there, or else by search."""
    references = table.references
    paths = [str(table.path.parent / reference.replace("\\", "/")) for reference in references]
    missing = [index for index, path in enumerate(paths) if not os.path.isfile(path)]  # noqa: PTH113
    if not missing or (len(missing) < len(paths) / 2 and not finder.has_searched):
        return paths
    prefix_length = 0
    if len(missing) == len(paths):
        prefix_length = finder.count_prefix_parts(references[:SAMPLE_ROW_COUNT])
    labels = table.get_values("label")
    matches_by_row = {}
    for index in missing:
        parts = finder.split_reference(references[index])[prefix_length:]
        matches_by_row[index] = _find_row_matches(finder, parts, labels[index])

    # If names repeat between splits, another split's file must not replace a missing image.
    has_repeated_names = any(len(matches) > 1 for matches in matches_by_row.values())
    splits = (
        table.get_values("split") if "split" in table.roles else [table.file_split] * len(paths)
    )
    splits_with_directory = {
        splits[index]
        for index, matches in matches_by_row.items()
        if any(finder.get_split(path) == splits[index] for path in matches)
    }
    for index, matches in matches_by_row.items():
        if has_repeated_names:
            expected = splits[index] if splits[index] in splits_with_directory else "train"
            in_split = [path for path in matches if finder.get_split(path) == expected]
            matches = in_split or [path for path in matches if finder.get_split(path) is None]
        if len(matches) > 1:
            name = finder.split_reference(references[index])[-1]
            exact = [path for path in matches if name in (Path(path).name, Path(path).stem)]
            matches = exact or matches
        if len(matches) > 1:
            raise UserError(
                f"{table.locate_row(index)}: {references[index]} could be {matches[0]} or "
                f"{matches[1]}: write its path from the table's directory, or move one of them away"
            )
        if matches:
            paths[index] = matches[0]
    return paths


def _find_row_matches(finder: ImageFinder, parts: list[str], label: str) -> list[str]:
    """Search in a directory named after the label first, unless that could be a split's name."""
    if parts and label and not find_split_in_name(label):
        return finder.find_matches([label, *parts]) or finder.find_matches(parts)
    return finder.find_matches(parts)


def _require_real_labels(table: AnnotationTable, earlier_tables: list[AnnotationTable]) -> None:
    """Reject a second labelled table for one split, and a constant in the place of labels."""
    for other in earlier_tables:
        if other.path.parent == table.path.parent and other.file_split == table.file_split:
            raise UserError(
                f"both {other.path} and {table.path} hold labels: give one as --data-root"
            )
    first = earlier_tables[0]
    labels = set(table.get_values("label")) - {""}
    classes = set(first.get_values("label")) - {""}
    if {label.lower() for label in labels} <= _PLACEHOLDER_LABELS:
        return
    advice = f"correct them, or give {first.path} as --data-root"
    if labels.isdisjoint(classes):
        raise UserError(f"{table.path} has labels of no training class: {advice}")
    may_be_placeholder = labels <= {"0", "0.0"} or table.path.parent == first.path.parent
    if may_be_placeholder and len(labels) == 1 and table.row_count > max(3, len(classes)):
        raise UserError(
            f"{table.path} has only the label {labels.pop()}, which may be a placeholder: {advice}"
        )


def _make_conflict_error(table: AnnotationTable, row_index: int, source: Path) -> UserError:
    prefix = f"{table.locate_row(row_index)}: {table.references[row_index]} is listed"
    conflict = "with another label, split or group: keep one"
    if source == table.path:
        return UserError(f"{prefix} above {conflict}")
    return UserError(f"{prefix} in {source} {conflict}, or give one table as --data-root")


def _describe_columns(table: AnnotationTable, root: Path) -> str:
    parts = [f"images in column {table.titles[table.path_index]!r}"]
    for role, column in table.roles.items():
        if role == "label" and table.label_title == ONE_HOT:
            parts.append(f"labels in {len(column.indices)} one-hot columns")
        else:
            titles = " and ".join(repr(table.titles[index]) for index in column.indices)
            parts.append(f"{role}s in column {titles}")
    return f"{os.path.relpath(table.path, root)} ({', '.join(parts)})"


def _clear_placeholder_labels(annotations: list[Annotation]) -> list[Annotation]:
    """Treat a label such as -1 or 'unknown' as missing, unless it is a training class."""
    classes = {row.label for row in annotations if row.label and row.split in ("", "train")}
    if not classes:
        return annotations
    placeholders = {row.label for row in annotations if row.label.lower() in _PLACEHOLDER_LABELS}
    placeholders -= classes
    return [row._replace(label="") if row.label in placeholders else row for row in annotations]


def _infer_directory_splits(annotations: list[Annotation], root: Path) -> list[Annotation] | None:
    """Give rows without a split that of their directory.

    Returns:
        The new annotations, or None if no row leaves the training split or none remains in it.
    """
    parents = {get_parent(row.path) for row in annotations if not row.split}
    parts_by_parent = {
        parent: Path(os.path.relpath(parent or ".", root)).parts for parent in parents
    }
    class_keys = set(map(canonicalize_name, {row.label for row in annotations}))
    names = {name for parts in parts_by_parent.values() for name in parts}
    names = {name for name in names if canonicalize_name(name) not in class_keys}
    splits_by_name = {
        name: split for name, split in match_sibling_splits(names).items() if split in SPLITS
    }
    splits_by_parent = {
        parent: next(filter(None, map(splits_by_name.get, reversed(parts))), "")
        for parent, parts in parts_by_parent.items()
    }
    result = [
        row._replace(split=row.split or splits_by_parent[get_parent(row.path)])
        for row in annotations
    ]
    has_training = any(row.label and row.split in ("", "train") for row in result)
    has_evaluation = not {"val", "test"}.isdisjoint(splits_by_parent.values())
    return result if has_training and has_evaluation else None


def merge_with_tables(
    directory_layout: ParsedLayout,
    tables: list[AnnotationTable],
    finder: ImageFinder,
    level: str | None,
) -> ParsedLayout:
    """Add the splits, groups and images of tables to class directories, which they must match.

    Args:
        directory_layout: The parsed class directories.
        tables: The annotation tables beside them.
        finder: The images.
        level: One of ``CLASS_LEVELS`` to ignore the tables' labels, or None.

    Returns:
        The merged layout.
    """
    normalize_path = make_path_normalizer()
    files = {normalize_path(file.path): file for file in directory_layout.annotations}
    classes = set(map(normalize_class_name, {file.label for file in directory_layout.annotations}))
    table_layout = parse_tables(tables, finder, level, classes)
    rows = {normalize_path(row.path): row for row in table_layout.annotations}

    pairs = [(row, files[key]) for key, row in rows.items() if key in files]
    labelled_pairs = [(row, file) for row, file in pairs if row.label]
    table_labels = [row.label for row, _ in labelled_pairs]
    directory_labels = [normalize_class_name(file.label) for _, file in labelled_pairs]
    # A table may use ids for the classes that the directories name.
    label_mapping = dict(zip(table_labels, directory_labels, strict=True))
    added = [
        row._replace(label=label_mapping.get(row.label, row.label))
        for key, row in rows.items()
        if key not in files and row.label
    ]
    listed_splits = {file.split for _, file in labelled_pairs}
    evaluation_pairs = [(row, file) for row, file in pairs if file.split in ("val", "test")]
    if (
        factorize_values(table_labels) != factorize_values(directory_labels)
        or any(label in classes and label != name for label, name in label_mapping.items())
        or any(key not in rows for key, file in files.items() if file.split in listed_splits)
        or any(row.split not in ("", file.split) for row, file in evaluation_pairs)
        or (added and classes.isdisjoint(row.label for row in added))
    ):
        raise UserError(
            f"{table_layout.annotation_files[0]} and the class directories beside it disagree: "
            "give the file as --data-root or, to use the directories, give --label-column outer or "
            "move the file away"
        )

    annotations = []
    for key, file in files.items():
        row = rows.get(key, file)
        annotations.append(file._replace(split=row.split or file.split, group=row.group))
    for row in added:
        directory_split = finder.get_split(row.path)
        if not row.split and directory_split in ("val", "test"):
            row = row._replace(split=directory_split)
        annotations.append(row)
    paths = table_layout.annotation_files
    description = directory_layout.description
    if paths:
        description += f", and {table_layout.description}"
    return ParsedLayout(directory_layout.root, annotations, description, paths)
