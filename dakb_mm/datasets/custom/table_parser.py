"""Parses one annotation file (delimited text, JSON Lines or COCO) into columns of strings."""

import codecs
import csv
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ...images import SPLITS
from ...utils.errors import UserError
from ..file_tree import IMAGE_SUFFIXES, is_image_name
from ..names import canonicalize_name, find_split_in_name, parse_split_name
from .image_finder import ImageFinder

SAMPLE_ROW_COUNT = 200
# Canonical column names, in order of preference.
_PATH_NAMES = ("path", "imagepath", "imgpath", "filepath", "filename", "file", "image")
_ID_NAMES = (
    *("filepaths", "filenames", "fname", "imagename", "imagefile", "imageid", "imgname", "imgid"),
    *("images", "img", "photo", "photoid", "picture", "idcode", "id", "name"),
)
_LABEL_NAMES = ("label", "classname", "class", "category")
_MAX_TITLE_ROWS = 20
_MAX_JSON_KEYS = 200
_SAMPLE_CHARACTER_COUNT = 1 << 18
_DELIMITERS = ",;\t|"
_PATH_AND_REST = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\s+(.*)", re.I)

# A row's line number (in COCO, its image number), and its values.
_Row = tuple[int, list[str]]
_Predicate = Callable[[str], bool]


class Column(NamedTuple):
    """A parsed value for each row, and the indices of the columns that it was parsed from."""

    values: list[str]
    indices: list[int]


@dataclass
class AnnotationTable:
    """An annotation file with one row per image.

    Attributes:
        path: The file.
        column_names: The header. The names are empty if the file has none.
        columns: The raw values of each column.
        line_numbers: The line of each row.
        path_index: The index of the column that refers to the images.
        error: A syntax error, to be raised only if the table is used.
        file_split: The split in the name of the file, or of a directory between it and the root.
        label_title: The title of the label column, or ``'one-hot'``, or ``''``.
        roles: The parsed ``'label'``, ``'split'`` and ``'group'`` columns, of those that exist.
            ``columns.assign_roles`` sets this and ``label_title``.
    """

    path: Path
    column_names: list[str]
    columns: list[list[str]]
    line_numbers: list[int]
    path_index: int
    error: str = ""
    file_split: str = ""
    label_title: str = ""
    roles: dict[str, Column] = field(default_factory=dict)

    @property
    def row_count(self) -> int:
        return len(self.line_numbers)

    @property
    def references(self) -> list[str]:
        """The raw values of the path column."""
        return self.columns[self.path_index]

    @property
    def canonical_names(self) -> list[str]:
        """The column names without case and punctuation."""
        return list(map(canonicalize_name, self.column_names))

    @property
    def titles(self) -> list[str]:
        """What ``--label-column`` calls each column: its name, or else its number from 1."""
        return [name or str(number) for number, name in enumerate(self.column_names, start=1)]

    @property
    def is_predictions(self) -> bool:
        """Whether ``dakb predict`` wrote this table."""
        return {"class_1", "probability_1"} <= set(self.column_names)

    def get_values(self, role: str) -> list[str]:
        """Return each row's value for ``role``, which is empty if no column has that role."""
        return self.roles[role].values if role in self.roles else [""] * self.row_count

    def locate_row(self, row_index: int) -> str:
        """Return the file and line of a row, for an error message."""
        unit = "image" if self.path.suffix.lower() == ".json" else "line"
        return f"{self.path}, {unit} {self.line_numbers[row_index]}"


def read_annotation_table(path: Path, finder: ImageFinder) -> AnnotationTable | None:
    """Parse a file, detecting its format, header and path column.

    Args:
        path: The file.
        finder: The images that the file may refer to.

    Returns:
        The table, without ``roles``, or None if no column refers to images.
    """
    sample_lines = _read_sample_lines(path)
    sample_values = read_sample_values(path)

    def is_relative_image(value: str) -> bool:
        return is_image_name(value) and is_file(path.parent / value.replace("\\", "/"))

    has_relative_paths = any(map(is_relative_image, sample_values))
    has_image = is_relative_image if has_relative_paths else finder.has_image

    def is_reference(value: str) -> bool:
        return is_image_name(value) or has_image(value)

    suffix = path.suffix.lower()
    delimiter = None
    if suffix not in (".json", ".jsonl"):
        delimiter = _detect_delimiter(sample_lines, is_reference)
        spaced_values = (value for line in sample_lines for value in _split_spaced_line(line))
        if not delimiter and not any(map(is_reference, spaced_values)):
            return None

    text = _read_file_text(path)
    errors: list[str] = []
    if suffix == ".json":
        rows = _parse_coco(text)
        if not rows:
            return _make_unsupported_json_table(path, sample_values, finder)
    elif suffix == ".jsonl":
        rows = _parse_json_lines(path, text, errors)
    elif delimiter:
        rows = list(_parse_csv(path, text, delimiter, is_reference, errors))
    else:
        rows = _parse_spaced_lines(text)
    # UTF-16 without a byte-order mark has a zero byte in its first character.
    undecodable = re.search("^.?\0|\ufffd", text)
    if undecodable:
        line = text.count("\n", 0, undecodable.start()) + 1
        errors.insert(0, f"{path}, line {line} is not UTF-8 text: save the file again as UTF-8")
    rows = [(line, values) for line, values in rows if any(values)]
    table = _build_table(path, rows, has_image, errors)
    if table:
        parents = Path(os.path.relpath(path.parent, finder.root)).parts
        splits = map(find_split_in_name, (path.stem, *reversed(parents)))
        table.file_split = next((split for split in splits if split in SPLITS), "")
    return table


def read_sample_values(path: Path) -> set[str]:
    """Return the values in the first lines of a file, whichever its delimiter is."""
    lines = _read_sample_lines(path)
    return {value.strip("\"' ") for line in lines for value in re.split('[,;\t|"]', line)}


def is_file(path: Path) -> bool:
    """Return ``path.is_file()``, or False on an error: a value can be too long for a file name."""
    try:
        return path.is_file()
    except OSError:
        return False


def _read_sample_lines(path: Path) -> list[str]:
    lines = _read_file_text(path, _SAMPLE_CHARACTER_COUNT).split("\n")
    return list(filter(str.strip, lines))[:SAMPLE_ROW_COUNT]


def _read_file_text(path: Path, max_characters: int = -1) -> str:
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    # Invalid bytes are reported later, if the file proves to be an annotation table.
    with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="replace") as file:
        return file.read(max_characters)


def _parse_json_lines(path: Path, text: str, errors: list[str]) -> list[_Row]:
    records: dict[int, dict[str, Any]] = {}
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            if line.strip():
                records[number] = {**json.loads(line, parse_int=str, parse_float=str)}
        except (ValueError, TypeError, RecursionError):
            errors.append(f"{path}, line {number} is not one JSON object: correct or delete it")
    if errors and not records and path.stem == "metadata":
        raise UserError(errors[0])
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    keys = keys[:_MAX_JSON_KEYS]
    rows = [
        (number, [_format_json_value(record.get(key)) for key in keys])
        for number, record in records.items()
    ]
    return [(0, keys), *rows]


def _parse_coco(text: str) -> list[_Row]:
    """Return each image with its categories and any ``seq_id``, or nothing if it is not COCO."""
    try:
        content = json.loads(text, parse_int=str, parse_float=str)
        names = {category["id"]: category["name"] for category in content["categories"]}
        labels: dict[str, set[str]] = {image["id"]: set() for image in content["images"]}
        for annotation in content.get("annotations", []):
            labels[annotation["image_id"]].add(names[annotation["category_id"]])
        records = [
            [image["file_name"], sorted(labels[image["id"]]), image.get("seq_id")]
            for image in content["images"]
        ]
    except (ValueError, TypeError, KeyError, RecursionError):
        return []
    header = ["file_name", "label"]
    if any(sequence_id for _, _, sequence_id in records):
        header.append("group")
    rows = [list(map(_format_json_value, record[: len(header)])) for record in records]
    return list(enumerate([header, *rows]))


def _format_json_value(value: object) -> str:
    if isinstance(value, list):
        # A label with several lines is rejected later, and so are several labels.
        return "\n".join(map(_format_json_value, value))
    return "" if value is None else str(value).strip()


def _make_unsupported_json_table(
    path: Path, sample_values: set[str], finder: ImageFinder
) -> AnnotationTable | None:
    """Return an empty table with an error, if the file names the images and is not predictions."""
    image_count = sum(is_image_name(value) and finder.has_image(value) for value in sample_values)
    if image_count < 2 or {"top", "probability"} <= sample_values:
        return None
    error = (
        f"{path} names the images, but is not complete and valid COCO JSON: give --data-root a CSV "
        "of path and label or, if the directories are the classes, give --label-column outer"
    )
    return AnnotationTable(path, ["path"], [[]], [], 0, error)


def _is_path_column_name(name: str) -> bool:
    return canonicalize_name(name) in _PATH_NAMES + _ID_NAMES


def _split_csv_line(line: str, delimiter: str) -> list[str]:
    line = line[: csv.field_size_limit()].replace("\0", "")
    reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    return [value.strip() for value in next(reader)]


def _detect_delimiter(lines: list[str], is_reference: _Predicate) -> str | None:
    """Return the delimiter that isolates a known column name or, failing that, the image names."""

    def score_delimiter(delimiter: str) -> tuple[bool, int, int]:
        rows = [_split_csv_line(line, delimiter) for line in lines]
        rows = [row for row in rows if len(row) > 1]
        first_references = (next(filter(is_reference, row), "") for row in rows)
        references = list(filter(None, first_references))
        return (
            any(_is_path_column_name(name) for row in rows[: _MAX_TITLE_ROWS + 1] for name in row),
            sum(set(reference).isdisjoint(_DELIMITERS) for reference in references),
            len(references) if 2 * len(references) >= len(lines) else 0,
        )

    scores = {delimiter: score_delimiter(delimiter) for delimiter in _DELIMITERS}
    best = max(scores, key=scores.__getitem__)
    return best if any(scores[best]) else None


def _parse_csv(
    path: Path, text: str, delimiter: str, is_reference: _Predicate, errors: list[str]
) -> Iterator[_Row]:
    """Yield the rows. After an unclosed quote, record an error and parse each line separately."""
    lines = [*text.split("\n"), ""]  # Only an unclosed quote joins this last line to another.
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    start = 1
    try:
        for values in reader:
            multiline_text = "\n".join(value for value in values if "\n" in value)
            quoted_rows = [line.split(delimiter) for line in multiline_text.splitlines()]
            quoted_values = (value.strip('" ') for row in quoted_rows if row[1:] for value in row)
            is_unclosed = reader.line_num == len(lines) and "\n" in multiline_text.strip()
            if is_unclosed or any(map(is_reference, quoted_values)):
                raise csv.Error
            yield start, [value.strip() for value in values]
            start = reader.line_num + 1
    except csv.Error:
        errors.append(f"{path}, line {start}: a quote encloses the lines below it: close it")
        for number, line in enumerate(lines[start - 1 :], start):
            yield number, _split_csv_line(line, delimiter) if line else []


def _split_spaced_line(line: str) -> list[str]:
    """Split a line into at most two values, either of which may contain spaces."""
    line = line.strip()
    if is_image_name(line):
        first, _, rest = line.partition(" ")
        return [first, rest.strip()] if first.isdecimal() and "/" in rest else [line]
    match = _PATH_AND_REST.fullmatch(line)
    return list(match.groups()) if match else line.split(maxsplit=1)


def _parse_spaced_lines(text: str) -> list[_Row]:
    """Parse lines of a path and a label. If more columns follow, every space is a delimiter."""
    lines = text.split("\n")
    sample = list(islice(filter(None, map(str.split, lines)), SAMPLE_ROW_COUNT))
    is_grid = len({len(row) for row in sample}) == 1 and all(
        not is_image_name(row[1]) and (value.isdecimal() or parse_split_name(value))
        for row in sample[1:]
        for value in row[2:]
    )
    rows = [line.split() if is_grid else _split_spaced_line(line) for line in lines]
    return list(enumerate(rows, start=1))


class _PathEvidence(NamedTuple):
    """How well a column's values refer to images."""

    has_matches: bool = False
    has_suffixes: bool = False
    reference_count: int = 0


def _build_table(
    path: Path, rows: list[_Row], has_image: _Predicate, errors: list[str]
) -> AnnotationTable | None:
    """Find the header and the path column, and transpose the rows below the header."""
    candidates = _find_path_candidates([row for _, row in rows[:SAMPLE_ROW_COUNT]], has_image)

    def has_reference(row: list[str]) -> bool:
        values = (value for index, value in enumerate(row) if index in candidates)
        return any(is_image_name(value) or has_image(value) for value in values)

    header, body = _split_header(rows, has_reference)
    width = len(header)
    names = list(map(canonicalize_name, header))
    evidence = {index: candidates[index] for index in candidates if index < width}
    if not evidence and not set(names).isdisjoint(_LABEL_NAMES):
        evidence = {index: _PathEvidence() for index in range(width) if names[index] in _PATH_NAMES}
    if not evidence:
        return None

    def rank_column(index: int) -> tuple[int, ...]:
        has_matches, has_suffixes, reference_count = evidence[index]
        name_rank = (*_PATH_NAMES, *_ID_NAMES, names[index]).index(names[index])
        is_row_number = names[index] in ("", "unnamed0", "index")
        return has_matches, has_suffixes, -name_rank, not is_row_number, reference_count

    best, *others = sorted(evidence, key=rank_column, reverse=True)
    columns = [
        [row[index] if index < len(row) else "" for _, row in body] for index in range(width)
    ]
    table = AnnotationTable(path, header, columns, [line for line, _ in body], best)
    is_tied = others and rank_column(others[0]) == rank_column(best)
    if is_tied and columns[others[0]] != columns[best]:
        errors.append(
            f"{path}: both column {table.titles[best]} and column {table.titles[others[0]]} name "
            "images: rename the right one to path"
        )
    long_line = next((line for line, row in body if any(row[width:])), None)
    if long_line:
        errors.append(
            f"{path}, line {long_line}: more than {width} values: quote text that holds a delimiter"
        )
    table.error = errors[0] if errors else ""
    return table


def _find_path_candidates(rows: list[list[str]], has_image: _Predicate) -> dict[int, _PathEvidence]:
    """Return the evidence for each column that may refer to the images, by column index."""
    candidates = {}
    for index in range(max(map(len, rows), default=0)):
        values = [row[index] for row in rows if index < len(row)]
        matched = list(filter(has_image, values))
        suffixed = list(filter(is_image_name, values))
        # Any number can equal an image's id by coincidence, so half of the values must match.
        if suffixed or (matched and 2 * len(matched) >= len(values) - 1):
            reference_count = len({*matched, *suffixed})
            candidates[index] = _PathEvidence(bool(matched), bool(suffixed), reference_count)
    max_count = max((evidence.reference_count for evidence in candidates.values()), default=0)
    return {
        index: evidence
        for index, evidence in candidates.items()
        if 2 * evidence.reference_count >= max_count
    }


def _split_header(
    rows: list[_Row], has_reference: Callable[[list[str]], bool]
) -> tuple[list[str], list[_Row]]:
    """Return the column names, which are empty if there is no header, and the data rows."""
    sample = [row for _, row in rows[:SAMPLE_ROW_COUNT]]
    header_index = _find_header_index(sample, has_reference)
    if header_index is not None:
        header = sample[header_index]
        return header, [(line, row) for line, row in rows[header_index:] if row != header]
    start = next((index for index, row in enumerate(sample) if has_reference(row)), 0)
    # A single value above the first image is a title. Anything else is a data row, even if invalid.
    body = [(line, row) for line, row in rows[:start] if any(row[1:])] + rows[start:]
    return [""] * (len(sample[start]) if sample else 0), body


def _find_header_index(
    rows: list[list[str]], has_reference: Callable[[list[str]], bool]
) -> int | None:
    """Return the most likely header among the rows above the first image, if any can be one."""
    scores = {}
    for index, row in enumerate(rows[: _MAX_TITLE_ROWS + 1]):
        has_path_name = any(map(_is_path_column_name, row))
        if any(map(is_image_name, row)) or (has_reference(row) and not has_path_name):
            break
        later_rows = [other for other in rows[index + 1 :] if other != row]
        # A data row whose image is missing still has its label in common with other rows.
        is_data = any(
            value and value == other_value
            for other in later_rows
            for value, other_value in zip(row, other, strict=False)
        )
        value_count = sum(map(bool, row))
        is_title = value_count == 1 and any(any(other[1:]) for other in later_rows)
        if not is_title and (has_path_name or not is_data):
            has_label_name = any(canonicalize_name(name) in _LABEL_NAMES for name in row)
            scores[index] = (has_path_name + has_label_name, value_count, index)
    return max(scores, key=scores.__getitem__, default=None)
