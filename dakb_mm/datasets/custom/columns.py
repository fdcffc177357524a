"""Detects a table's label, split and group columns from their names and values."""

import re
from collections.abc import Collection
from dataclasses import replace

from ...images import SPLITS
from ...utils.errors import UserError
from ..class_directories import CLASS_LEVELS
from ..names import (
    canonicalize_name,
    is_ambiguous_split_name,
    is_unlabelled_name,
    match_sibling_splits,
    normalize_class_name,
    parse_split_name,
    split_words,
)
from .table_parser import AnnotationTable, Column

# The value of --label-column that selects all binary columns.
ONE_HOT = "one-hot"

_LABEL_NAME_PATTERN = re.compile(
    r"(?:true|gt|class|image)?(?:labels?|class(?:es)?|categor(?:y|ies)|targets?)"
    r"(?:names?|id|idx|index)?|groundtruth|gt"
)
_NON_LABEL_NAME_PATTERN = re.compile(
    r"notes?|comments?|remarks?|descriptions?|captions?|text|source|licen[cs]e|author|index|k?fold"
    r"|annotator|photographer|unnamed\d+|(?:patient|specimen|lesion|study|user)id|(?:cre|upd)atedat"
    r"|.*(?:url|path|timestamp|width|height)|date(?:time|taken)?|time"
    r"|(?:bbox)?[xy](?:min|max|[12])|bbox"
)
_LIST_PATTERN = re.compile(r""".*\n|[\[{].*["',].*[\]}]$""")
_SPLIT_COLUMN_NAMES = ("set", "subset", "dataset", "usage", "phase", "stage", "fold")
_MAX_SPLIT_VALUES = 20
_TRUE_VALUES = {"1", "1.0", "true", "yes", "y", "t", "x"}
_FALSE_VALUES = {"0", "0.0", "false", "no", "n", "f", ""}
# As pandas, R, databases and spreadsheets write a missing value.
_MISSING_VALUES = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "<NA>", "NULL", "null", "?", "-"}


def assign_roles(
    table: AnnotationTable, label_column: str | None, directory_classes: Collection[str]
) -> AnnotationTable:
    """Detect and parse the label, split and group columns.

    Args:
        table: The parsed file.
        label_column: The title of the label column, or ``ONE_HOT``, or None to detect it. One of
            ``CLASS_LEVELS`` leaves the labels to the directories.
        directory_classes: The names of the class directories beside the table.

    Returns:
        A copy of ``table`` with ``roles`` and ``label_title``.
    """
    label_index = _find_column(table, label_column) if label_column else None
    label_indices = find_label_columns(table) if label_index is None else [label_index]
    reserved = {table.path_index, *label_indices}
    binary_indices = _find_binary_columns(table, reserved)
    if not label_indices and _is_one_hot(table, binary_indices):
        # One of the classes can be called train.
        names = [table.column_names[index] for index in binary_indices]
        has_flag_name = any("is" in split_words(name) for name in names)
        if len(match_sibling_splits(names)) == 1 and not has_flag_name:
            reserved.update(binary_indices)
    split = _parse_split_column(table, reserved)
    split_indices = split.indices if split else []
    group = _parse_group_column(table, {*reserved, *split_indices})

    used = {table.path_index, *split_indices, *(group.indices if group else [])}
    label_title = label_column or _choose_label_column(table, used, directory_classes)
    label = _parse_label_column(table, label_title, used)
    roles = {"label": label, "split": split, "group": group}
    present = {role: column for role, column in roles.items() if column}
    return replace(table, label_title=label_title, roles=present)


def find_label_columns(table: AnnotationTable) -> list[int]:
    """Return the indices of the columns with a name such as 'label', 'class' or 'category'."""
    names = table.canonical_names
    return [index for index, name in enumerate(names) if _LABEL_NAME_PATTERN.fullmatch(name)]


def factorize_values(values: list[str]) -> tuple[int, ...]:
    """Number the values by first occurrence, so that class ids and class names compare equal."""
    codes: dict[str, int] = {}
    return tuple(codes.setdefault(value, len(codes)) for value in values)


def reject_control_characters(table: AnnotationTable, values: list[str], value: str) -> None:
    """Raise ``UserError`` if ``value``, one of a column's ``values``, has a control character."""
    if re.search(r"[\x00-\x08\x0e-\x1b]", value):
        location = table.locate_row(values.index(value))
        raise UserError(f"{location}: {value!r} holds a control character: remove it")


def _find_column(table: AnnotationTable, title: str) -> int | None:
    """Return the index of the column with this title, preferring an exact match."""
    titles = table.titles
    indices = [index for index, other in enumerate(titles) if other == title]
    if not indices:
        key = canonicalize_name(title)
        indices = [index for index, other in enumerate(titles) if canonicalize_name(other) == key]
    return next((index for index in indices if index != table.path_index), None)


def _parse_group_column(table: AnnotationTable, excluded: Collection[int]) -> Column | None:
    for index, name in enumerate(table.canonical_names):
        if index not in excluded and name in ("group", "groups", "groupid"):
            values = ["" if value in _MISSING_VALUES else value for value in table.columns[index]]
            return Column(list(map(normalize_class_name, values)), [index])
    return None


def _parse_split_column(table: AnnotationTable, excluded: Collection[int]) -> Column | None:
    """Parse a column of split names, or else the binary columns that are named after splits."""
    names = table.column_names
    candidates = [index for index in range(len(names)) if index not in excluded]
    if table.is_predictions:  # A predicted class can be called train.
        candidates = [index for index in candidates if not names[index].startswith("class_")]
    indices = [index for index in candidates if canonicalize_name(names[index]) == "split"][:1]
    if not indices:
        may_be_label = not find_label_columns(table)
        indices = [
            index
            for index in candidates
            if _has_split_values(names[index], table.columns[index], may_be_label)
        ]
    if not indices:
        flags = _parse_split_flags(table, candidates)
        if flags:
            return flags
        indices = [index for index in candidates if _is_split_column_name(names[index])]
    if not indices:
        return None
    parsed = [_parse_split_values(table, index) for index in indices]
    for index, splits in zip(indices, parsed, strict=True):
        if splits != parsed[0]:
            raise UserError(
                f"{table.path}: both column {table.titles[indices[0]]} and column "
                f"{table.titles[index]} hold splits: rename the right one to split"
            )
    return Column(parsed[0], indices)


def _is_split_column_name(name: str) -> bool:
    words = set(split_words(name))
    return bool(words & {"split", "partition"}) or words >= {"train", "test"}


def _map_values_to_splits(values: list[str]) -> dict[str, str]:
    """Return the split of each distinct value, or '' for a value that is not one."""
    distinct = list(dict.fromkeys(values))
    siblings = match_sibling_splits(distinct) if len(distinct) <= _MAX_SPLIT_VALUES else {}
    return {value: parse_split_name(value) or siblings.get(value, "") for value in distinct}


def _has_split_values(name: str, values: list[str], may_be_label: bool) -> bool:
    values = list(filter(None, values))
    splits = _map_values_to_splits(values)
    distinct = set(splits.values()) & set(SPLITS)
    if not distinct or canonicalize_name(name) in _SPLIT_COLUMN_NAMES:
        return bool(distinct)
    if len(distinct) == 1:  # A column that holds only 'valid' describes quality, not splits.
        return all(splits.values()) and distinct != {"val"}
    return not may_be_label or 2 * sum(bool(splits[value]) for value in values) > len(values)


def _parse_split_values(table: AnnotationTable, index: int) -> list[str]:
    values = table.columns[index]
    splits = _map_values_to_splits(values)
    for value, split in splits.items():
        is_valid = split and ("train" in splits.values() or not is_ambiguous_split_name(value))
        if value and not is_valid and not is_unlabelled_name(value):
            raise UserError(
                f"{table.locate_row(values.index(value))}: split must be train, val or test, not "
                f"{value!r}: correct column {table.titles[index]}, or delete it"
            )
    return [splits[value] for value in values]


def _parse_split_flags(table: AnnotationTable, candidates: list[int]) -> Column | None:
    """Parse binary columns such as ``is_train`` and ``is_valid``."""
    indices = {}
    for index in candidates:
        words = split_words(table.column_names[index])
        split = "train" if "training" in words else parse_split_name(table.column_names[index])
        if split in SPLITS and _is_binary(table.columns[index]):
            true_count = sum(map(_is_true, table.columns[index]))
            # If most rows are 'valid', the column describes quality, not splits.
            if "valid" not in words or 2 * true_count <= table.row_count:
                indices[str(split)] = index
    if not indices:
        return None
    splits = ["test" if "train" in indices else "train"] * table.row_count
    # Later splits overwrite earlier ones, so a row in two splits is not trained on.
    for split in filter(indices.__contains__, SPLITS):
        for row_index, value in enumerate(table.columns[indices[split]]):
            if _is_true(value):
                splits[row_index] = split
    return Column(splits, list(indices.values()))


def _is_true(value: str) -> bool:
    return value.lower() in _TRUE_VALUES


def _is_binary(values: list[str]) -> bool:
    distinct = {value.lower() for value in set(values)}
    return distinct <= _TRUE_VALUES | _FALSE_VALUES and distinct != {""}


def _find_binary_columns(table: AnnotationTable, excluded: Collection[int]) -> list[int]:
    return [
        index
        for index, name in enumerate(table.column_names)
        if name and index not in excluded and _is_binary(table.columns[index])
    ]


def _find_true_columns(table: AnnotationTable, indices: list[int]) -> list[list[int]]:
    """Return, for each row, those of the column ``indices`` whose value is true."""
    true_indices: list[list[int]] = [[] for _ in range(table.row_count)]
    for index in indices:
        for row_index, value in enumerate(table.columns[index]):
            if value != "0" and _is_true(value):  # Most values are "0", which is quick to test.
                true_indices[row_index].append(index)
    return true_indices


def _is_one_hot(table: AnnotationTable, indices: list[int]) -> bool:
    """Return whether no row is true in two of the columns, and most are true in one."""
    counts = list(map(len, _find_true_columns(table, indices)))
    return len(indices) > 1 and max(counts) == 1 and 2 * sum(counts) > len(counts)


def _parse_one_hot_labels(table: AnnotationTable, indices: list[int]) -> Column:
    names = {index: normalize_class_name(table.column_names[index]) for index in indices}
    class_indices = [index for index in indices if not is_unlabelled_name(names[index])]
    labels = []
    for row_index, true_indices in enumerate(_find_true_columns(table, class_indices)):
        if len(true_indices) > 1:
            raise UserError(
                f"{table.locate_row(row_index)}: both {names[true_indices[0]]!r} and "
                f"{names[true_indices[1]]!r} are true, but an image has one class: keep one, or "
                "choose one column with --label-column"
            )
        labels.append(names[true_indices[0]] if true_indices else "")
    return Column(labels, indices)


def _parse_label_column(
    table: AnnotationTable, title: str, excluded: Collection[int]
) -> Column | None:
    if title == ONE_HOT:
        binary_indices = _find_binary_columns(table, excluded)
        if binary_indices:
            return _parse_one_hot_labels(table, binary_indices)
    index = _find_column(table, title) if title and title not in CLASS_LEVELS else None
    if index is None:
        return None
    values = table.columns[index]
    labels = dict.fromkeys(values, "")
    for value in labels:
        parts = re.split(r"\s*[,;|#]\s*", value)
        is_joined = len(parts) > 1 and all(part in labels for part in parts)
        if is_joined or _LIST_PATTERN.match(value):
            raise UserError(
                f"{table.locate_row(values.index(value))}: the label {value[:60]!r} is a list or "
                "spans several lines, but an image has one class: keep one, or close its quote"
            )
        reject_control_characters(table, values, value)
        if value not in _MISSING_VALUES and not is_unlabelled_name(value):
            labels[value] = normalize_class_name(value)
    return Column([labels[value] for value in values], [index])


def _choose_label_column(
    table: AnnotationTable, excluded: Collection[int], directory_classes: Collection[str]
) -> str:
    """Return the title of the only possible label column, or ``ONE_HOT``, or ''."""
    columns = table.columns
    titles = table.titles
    names = {
        index: name for index, name in enumerate(table.canonical_names) if index not in excluded
    }
    for index, name in names.items():
        if name == "label" or table.column_names == ["", ""]:
            return titles[index]
    candidates = _find_label_candidates(table, names)
    if table.file_split in ("val", "test"):  # Its labels must be the training directories' classes.
        classes = set(directory_classes)
        candidates = [index for index in candidates if set(columns[index]) <= classes] or candidates

    # Columns that partition the rows identically are one choice.
    choices: dict[tuple[int, ...], str] = {}
    binary_indices = _find_binary_columns(table, excluded)
    if (
        not find_label_columns(table)
        and len(binary_indices) > 1
        and (set(candidates) <= set(binary_indices) or _is_one_hot(table, binary_indices))
    ):
        candidates = [index for index in candidates if index not in binary_indices]
        choices[factorize_values(_parse_one_hot_labels(table, binary_indices).values)] = ONE_HOT
    # The last one assigned wins: text is preferred to numbers, and then the leftmost column.
    for index in sorted(candidates, key=lambda index: (_has_text(columns[index]), -index)):
        choices[factorize_values(columns[index])] = titles[index]
    if len(choices) > 1:
        options = [titles[index] for index in candidates]
        if ONE_HOT in choices.values():
            options.append(ONE_HOT)
        alternative = ", or outer for the directories" if directory_classes else ""
        raise UserError(
            f"{table.path}: the labels could be column {' or '.join(map(repr, options))}: choose "
            f"one with --label-column{alternative}"
        )
    return next(iter(choices.values()), "")


def _find_label_candidates(table: AnnotationTable, names: dict[int, str]) -> list[int]:
    """Return the columns that may be labels. ``names`` has each unused column's canonical name."""
    columns = table.columns
    indices = [index for index in names if not _NON_LABEL_NAME_PATTERN.fullmatch(names[index])]
    indices = [index for index in indices if names[index]] or indices  # Row numbers have no name.
    varying = [
        index
        for index in indices
        if _can_be_classes(columns[index], names[index]) and len(set(columns[index]) - {""}) > 1
    ]
    repeating = [index for index in varying if _has_repeats(columns[index])]
    named = find_label_columns(table)
    if not named:
        return repeating or varying
    # Beside a column that subdivides it, such as species, 'class' may be only a taxonomic rank.
    finer = [index for index in repeating if _is_subdivision(columns[index], columns[named[0]])]
    return sorted({*named, *finer})


def _is_subdivision(fine: list[str], coarse: list[str]) -> bool:
    pairs = set(filter(all, zip(fine, coarse, strict=True)))
    return len(pairs) == len({value for value, _ in pairs}) > len({value for _, value in pairs}) > 0


def _has_text(values: list[str]) -> bool:
    return not "".join(values).isdecimal()


def _has_repeats(values: list[str]) -> bool:
    return len(set(values) - {""}) < sum(map(bool, values))


def _can_be_classes(values: list[str], name: str) -> bool:
    distinct = set(values) - {""}
    is_numeric = all(re.fullmatch(r"-?\d+(?:[.,]\d+)?", value) for value in distinct)
    is_measurement = is_numeric and any(re.search(r"[.,]0*[1-9]", value) for value in distinct)
    is_short = len(values) <= 10 and name != "id"
    return bool(distinct) and not is_measurement and (_has_repeats(values) or is_short)
