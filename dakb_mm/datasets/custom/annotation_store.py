"""The annotation store: ``dakb_labels.csv``, which ``dakb label`` writes.

Users keep this file for years, so every release must read it. Only this module knows its columns,
and docs/labelling.md documents them.
"""

import csv
import io
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import filelock

from ...images import ImageRecord, ImageTable
from ...images.identity import compute_short_digest
from ...utils.errors import UserError
from ...utils.files import format_csv, write_text_atomically
from ..annotations import read_annotation_text
from ..file_tree import make_path_normalizer
from ..names import normalize_class_name, require_distinct_classes

FILE_NAME = "dakb_labels.csv"
_COLUMNS = ["path", "label", "confirmed", "typical", "digest", "pixels", "bytes"]
_BOOLEANS = {"yes": True, "no": False}
# Without a prefix, a spreadsheet would parse some digests as numbers and round them.
_DIGEST_PREFIX = "sha256:"


class AnnotationRecord(NamedTuple):
    """One row of the annotation store.

    Attributes:
        path: The image, relative to the store's directory. If empty, the row only declares a class.
        label: The class name.
        is_confirmed: Whether the label has been checked a second time.
        is_randomly_sampled: False if active learning or a person selected the image.
        file_digest: The digest of the file's bytes.
        pixel_digest: The digest of the decoded pixels.
        file_size: The size in bytes, or 0 if it is unknown.
    """

    path: str
    label: str
    is_confirmed: bool = False
    is_randomly_sampled: bool = False
    file_digest: str = ""
    pixel_digest: str = ""
    file_size: int = 0

    def apply_to(self, image: ImageRecord) -> ImageRecord:
        """Return a copy of ``image`` with this record's label and flags."""
        return replace(
            image,
            label=self.label,
            is_confirmed=self.is_confirmed,
            is_randomly_sampled=self.is_randomly_sampled,
        )


def _serialize_record(record: AnnotationRecord) -> list[object]:
    """Map a record's fields to the stored columns."""
    row: dict[str, object] = {
        "path": _escape_text(record.path),
        "label": _escape_text(record.label),
    }
    if record.path:
        row |= {
            "confirmed": "yes" if record.is_confirmed else "no",
            "typical": "yes" if record.is_randomly_sampled else "no",
            "digest": _DIGEST_PREFIX + record.file_digest,
            "pixels": _DIGEST_PREFIX + record.pixel_digest,
            "bytes": record.file_size,
        }
    return [row.get(column, "") for column in _COLUMNS]


def _parse_record(values: list[str]) -> AnnotationRecord:
    """Map the stored columns to a record's fields."""
    row = dict(zip(_COLUMNS, values, strict=True))
    label = normalize_class_name(row["label"].removeprefix("'"))
    if not label:
        raise ValueError("the label is empty")
    if not row["path"]:
        return AnnotationRecord("", label)
    return AnnotationRecord(
        path=row["path"].removeprefix("'"),
        label=label,
        is_confirmed=_BOOLEANS[row["confirmed"].lower()],
        is_randomly_sampled=_BOOLEANS[row["typical"].lower()],
        file_digest=row["digest"].removeprefix(_DIGEST_PREFIX),
        pixel_digest=row["pixels"].removeprefix(_DIGEST_PREFIX),
        file_size=int(row["bytes"]),
    )


def _escape_text(text: str) -> str:
    # The CSV writer puts an apostrophe before text that resembles a formula, so parsing removes
    # one leading apostrophe. A literal one must therefore be doubled.
    return f"'{text}" if text.startswith("'") else text


class AnnotationStore:
    """Reads and updates the ``dakb_labels.csv`` of a data root.

    Args:
        root: The data root. The store is inside a directory, or beside an annotation file.

    Attributes:
        directory: The directory that the stored paths are relative to.
        path: The CSV file, which need not exist.
    """

    def __init__(self, root: Path) -> None:
        self.directory = root if root.is_dir() else root.parent
        self.path = self.directory / FILE_NAME

    def create_record(
        self, image: ImageRecord, label: str, is_confirmed: bool, is_randomly_sampled: bool
    ) -> AnnotationRecord:
        """Return a record for ``image`` without storing it. The image must be decodable."""
        if image.problem:
            raise UserError(f"cannot label {image.name}: {image.problem}")
        return AnnotationRecord(
            path=Path(os.path.relpath(image.path, self.directory)).as_posix(),
            label=label,
            is_confirmed=is_confirmed,
            is_randomly_sampled=is_randomly_sampled,
            file_digest=image.identity.digest,
            pixel_digest=image.identity.pixels,
            file_size=_get_file_size(image),
        )

    def read(self) -> list[AnnotationRecord]:
        """Return all stored records. A malformed file is a ``UserError``."""
        if not self.path.exists():
            return []
        reader = csv.reader(io.StringIO(read_annotation_text(self.path)))
        try:
            if next(reader, None) != _COLUMNS:
                raise ValueError("unexpected column names")
            return [_parse_record(values) for values in reader if any(values)]
        except (ValueError, KeyError, csv.Error) as error:
            raise UserError(
                f"{self.path}, line {reader.line_num} is not as `dakb label` writes it: it needs "
                f"the columns {','.join(_COLUMNS)}, with commas, a label, and yes or no twice"
            ) from error

    def update_records(
        self, removed: Iterable[AnnotationRecord], added: Iterable[AnnotationRecord]
    ) -> None:
        """Rewrite the file atomically, keeping what other processes have written meanwhile."""
        with filelock.FileLock(self.directory / ".dakb_labels.lock"):
            removed = set(removed)
            remaining = [record for record in self.read() if record not in removed]
            latest = {
                (record.path, record.file_digest or record.label): record
                for record in (*remaining, *added)
            }
            write_text_atomically(
                self.path, format_csv([_COLUMNS, *map(_serialize_record, latest.values())])
            )

    def find(self, images: Sequence[ImageRecord]) -> dict[ImageRecord, AnnotationRecord]:
        """Match the stored records to ``images``: by path or, for a moved file, by digest.

        An image at a path that no record names is read only if its size is that of a moved file.

        Returns:
            The record of each image that has one.
        """
        normalize_path = make_path_normalizer()
        by_path = {normalize_path(os.path.abspath(image.path)): image for image in images}  # noqa: PTH100
        matches = {}
        moved = {}
        for record in self.read():
            if not record.path:
                continue
            image = by_path.get(normalize_path(os.path.abspath(self.directory / record.path)))  # noqa: PTH100
            # Editing a file's metadata changes its digest, but not its pixels.
            if image and (
                _compute_file_digest(image) == record.file_digest
                or image.identity.pixels == record.pixel_digest
            ):
                matches[image] = record
            else:
                moved[record.file_digest] = record
        sizes = {record.file_size for record in moved.values()}
        for image in images:
            if moved and image not in matches and (0 in sizes or _get_file_size(image) in sizes):
                digest = _compute_file_digest(image)
                if digest in moved:
                    matches[image] = moved.pop(digest)
        return matches

    def apply_to(self, table: ImageTable) -> ImageTable:
        """Return ``table`` with the stored labels overriding its own."""
        record_count = sum(bool(record.path) for record in self.read())
        if not record_count:
            return table
        matches = self.find(table.rows)
        images = [
            matches[image].apply_to(image) if image in matches else image for image in table.rows
        ]
        images.sort(key=lambda image: (image.label is None, image.label, image.path))
        classes = tuple(dict.fromkeys(image.label for image in images if image.label is not None))
        require_distinct_classes(self.path, classes)

        layout = table.layout or "it is laid out"
        layout += f", with {len(matches)} label(s) from {FILE_NAME}"
        replaced_count = sum(image.label not in (None, matches[image].label) for image in matches)
        if replaced_count:
            layout += f", of which {replaced_count} replace the data's own"
        if record_count > len(matches):
            layout += f" ({record_count - len(matches)} more there match no image)"
        return replace(table, rows=images, classes=classes, layout=layout)


def _compute_file_digest(image: ImageRecord) -> str:
    """Return the file digest of ``image.identity`` without decoding, or '' on a read error."""
    with suppress(OSError):
        return compute_short_digest(Path(image.path).read_bytes())
    return ""


def _get_file_size(image: ImageRecord) -> int:
    with suppress(OSError):
        return Path(image.path).stat().st_size
    return 0
