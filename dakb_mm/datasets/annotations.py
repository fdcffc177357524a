"""The annotations that every layout parser returns, and readers for plain annotation files."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..images import ImageRecord, ImageTable
from ..utils.errors import UserError
from .file_tree import Directory, make_path_normalizer
from .names import normalize_class_name, require_distinct_classes


class Annotation(NamedTuple):
    """What one directory or table row states about an image. An unstated field is empty."""

    path: str
    label: str
    split: str = ""
    group: str = ""


@dataclass
class ParsedLayout:
    """The result of a layout parser.

    Attributes:
        root: The directory that was parsed.
        annotations: One for each annotated image.
        description: The layout, in words.
        annotation_files: The annotation tables that were used.
    """

    root: Path
    annotations: list[Annotation]
    description: str
    annotation_files: list[Path] = field(default_factory=list)

    @property
    def has_labels(self) -> bool:
        return any(annotation.label for annotation in self.annotations)

    def to_image_table(self, tree: Directory) -> ImageTable:
        """Build the table: labelled images by class and path, then the others of ``tree``."""
        labelled = sorted(
            (normalize_class_name(annotation.label), annotation)
            for annotation in self.annotations
            if annotation.label
        )
        records = [
            ImageRecord(annotation.path, label, annotation.split or "train", annotation.group)
            for label, annotation in labelled
        ]
        classes = tuple(dict.fromkeys(label for label, _ in labelled))
        require_distinct_classes(self.root, classes)

        normalize_path = make_path_normalizer()
        groups = {annotation.path: annotation.group for annotation in self.annotations}
        unlabelled = {normalize_path(path): path for path in (*tree.iter_images(), *groups)}
        for record in records:
            unlabelled.pop(normalize_path(record.name), None)
        for path in sorted(unlabelled.values()):
            records.append(ImageRecord(path, group=groups.get(path, "")))

        used = {normalize_path(str(path)) for path in self.annotation_files}
        used.update(normalize_path(record.name) for record in records)
        skipped = [path for path in tree.iter_other_files() if normalize_path(path) not in used]
        return ImageTable(records, classes, self.root, self.description, skipped)


def read_key_value_file(path: Path) -> dict[str, str]:
    """Read a benchmark's ``key value`` lines. Keys must be unique; a value may contain spaces."""
    pairs = {}
    for line_number, line in enumerate(read_annotation_text(path).splitlines(), start=1):
        fields = line.split(maxsplit=1)
        if not fields:
            continue
        if len(fields) != 2 or fields[0] in pairs:
            raise UserError(
                f"{path}, line {line_number}: expected a new id, a space and a value, "
                f"not {line!r}: restore the official file"
            )
        pairs[fields[0]] = fields[1].strip()
    return pairs


def read_annotation_text(path: Path) -> str:
    """Read a UTF-8 file. Raise ``UserError`` if it is missing or has another encoding."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text: save it again as UTF-8") from error
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing: unpack the whole dataset again") from error
