"""The FGVC-Aircraft benchmark, labelled by variant."""

from pathlib import Path

from mmpretrain.registry import DATASETS

from ..images import ImageRecord, ImageTable
from ..utils.errors import UserError
from .annotations import read_annotation_text, read_key_value_file
from .base import IndexedDataset
from .download import SOURCES
from .file_tree import find_root

_ANNOTATION_FILES = {"train": "images_variant_trainval.txt", "test": "images_variant_test.txt"}


@DATASETS.register_module()
class Aircraft100(IndexedDataset):
    """FGVC-Aircraft: 100 variants, 6,667 training (its trainval) and 3,333 test images.

    Maji et al. 2013, "Fine-Grained Visual Classification of Aircraft". It has no validation split
    here. The arguments are those of ``IndexedDataset``.
    """

    def read_table(self, root: Path) -> ImageTable:
        return read_aircraft(root)


def is_aircraft(directory: Path) -> bool:
    """Return whether ``directory`` holds FGVC-Aircraft's annotation files."""
    return (directory / _ANNOTATION_FILES["train"]).is_file()


def read_aircraft(data_root: Path) -> ImageTable:
    """Read FGVC-Aircraft from ``data_root``, or from up to two levels above or below it."""
    root = find_root(data_root, is_aircraft, SOURCES["aircraft"].format_missing_message(data_root))
    lines = read_annotation_text(root / "variants.txt").splitlines()
    classes = tuple(line.strip() for line in lines if line.strip())
    records = []
    for split, file_name in _ANNOTATION_FILES.items():
        variants = read_key_value_file(root / file_name)
        unknown = set(variants.values()) - set(classes)
        if unknown:
            raise UserError(f"{root / file_name} has {min(unknown)!r}, which variants.txt lacks")
        records += [
            ImageRecord(str(root / "images" / f"{image_id}.jpg"), variant, split)
            for image_id, variant in variants.items()
        ]
    return ImageTable(records, classes, root, "FGVC-Aircraft, by variant")
