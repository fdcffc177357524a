"""The CUB-200-2011 benchmark."""

from pathlib import Path

from mmpretrain.registry import DATASETS

from ..images import ImageRecord, ImageTable
from ..utils.errors import UserError
from .annotations import read_key_value_file
from .base import IndexedDataset
from .download import SOURCES
from .file_tree import find_root


@DATASETS.register_module()
class CUB200(IndexedDataset):
    """CUB-200-2011: 200 bird species, 5,994 training and 5,794 test images.

    Wah et al. 2011, "The Caltech-UCSD Birds-200-2011 Dataset". It has no validation split. The
    arguments are those of ``IndexedDataset``.
    """

    def read_table(self, root: Path) -> ImageTable:
        return read_cub(root)


def is_cub(directory: Path) -> bool:
    """Return whether ``directory`` holds CUB-200-2011's annotation files."""
    return (directory / "image_class_labels.txt").is_file()


def read_cub(data_root: Path) -> ImageTable:
    """Read CUB-200-2011 from ``data_root``, or from up to two levels above or below it."""
    root = find_root(data_root, is_cub, SOURCES["cub"].format_missing_message(data_root))
    class_names = read_key_value_file(root / "classes.txt")
    class_ids = read_key_value_file(root / "image_class_labels.txt")
    is_training = read_key_value_file(root / "train_test_split.txt")
    records = []
    for image_id, file_name in read_key_value_file(root / "images.txt").items():
        try:
            split = {"1": "train", "0": "test"}[is_training[image_id]]
            label = class_names[class_ids[image_id]]
        except KeyError as error:
            raise UserError(
                f"{root}: image {image_id} has no valid class or split: restore the official lists"
            ) from error
        records.append(ImageRecord(str(root / "images" / file_name), label, split))
    return ImageTable(records, tuple(class_names.values()), root, "CUB-200-2011")


def read_cub_boxes(data_root: Path) -> dict[str, list[float]]:
    """Read CUB's bounding boxes. They serve evaluation only: no model here trains on them.

    Returns:
        The bird's box ``[x1, y1, x2, y2]`` in pixels, by image path.
    """
    root = read_cub(data_root).root
    box_lines = read_key_value_file(root / "bounding_boxes.txt")
    boxes = {}
    for image_id, file_name in read_key_value_file(root / "images.txt").items():
        x, y, width, height = map(float, box_lines[image_id].split())
        boxes[str(root / "images" / file_name)] = [x, y, x + width, y + height]
    return boxes
