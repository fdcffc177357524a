"""The Stanford Cars benchmark. Its site is offline, so each redistributed layout is supported."""

from pathlib import Path
from typing import Any

import mat4py
from mmpretrain.registry import DATASETS

from ..images import ImageRecord, ImageTable
from ..utils.errors import UserError
from .base import IndexedDataset
from .class_directories import read_class_directories
from .file_tree import find_root, list_subdirectories
from .names import match_sibling_splits

_MERGED_FILE = "cars_annos.mat"
_ANNOTATION_FILES = {"train": "cars_train_annos.mat", "test": "cars_test_annos_withlabels.mat"}
_DEVKIT_DIRECTORIES = (".", "devkit", "car_devkit/devkit")


@DATASETS.register_module()
class Cars196(IndexedDataset):
    """Stanford Cars: 196 models, 8,144 training and 8,041 test images.

    Krause et al. 2013, "3D Object Representations for Fine-Grained Categorization". It has no
    validation split. The arguments are those of ``IndexedDataset``.
    """

    def read_table(self, root: Path) -> ImageTable:
        return read_cars(root)


def is_annotated_cars(directory: Path) -> bool:
    """Return whether ``directory`` is a root of Stanford Cars with MATLAB annotation files."""
    if (directory / _MERGED_FILE).is_file():
        return True
    is_devkit = directory.resolve().name in ("devkit", "car_devkit")
    return not is_devkit and _find_annotation(directory, _ANNOTATION_FILES["train"]) is not None


def require_car_labels(root: Path) -> None:
    """Raise ``UserError`` if ``root`` has the images without the annotations, as on Kaggle."""
    required = (*_ANNOTATION_FILES.values(), "cars_meta.mat")
    missing = [name for name in required if _find_annotation(root, name) is None]
    if missing and _has_images(root):
        note = f" ({_MERGED_FILE} labels only car_ims/)" if (root / _MERGED_FILE).is_file() else ""
        raise UserError(
            f"{root} has the images of Stanford Cars, but is missing {', '.join(missing)}{note}: "
            "get the devkit and the test labels, and put them there or in devkit/"
        )


def read_cars(data_root: Path) -> ImageTable:
    """Read Stanford Cars from ``data_root``, or from up to two levels above or below it."""
    root = find_root(
        data_root,
        lambda path: is_annotated_cars(path) or _has_class_directories(path) or _has_images(path),
        f"no Stanford Cars at {data_root}: its site is gone, so point --data-root at a copy "
        f"with devkit/ and cars_train/, with {_MERGED_FILE} and car_ims/, or with class "
        "directories under train/ and test/ (Krause et al. 2013; for research use)",
    )
    has_devkit = _find_annotation(root, _ANNOTATION_FILES["train"]) is not None
    if has_devkit and (root / "cars_train").is_dir():
        return _read_devkit(root)
    if _has_class_directories(root):
        return read_class_directories(root)
    has_other_layout = has_devkit or _has_images(root)
    if (root / _MERGED_FILE).is_file() and ((root / "car_ims").is_dir() or not has_other_layout):
        return _read_merged(root)
    return _read_devkit(root)


def _find_annotation(root: Path, file_name: str) -> Path | None:
    candidates = (root / directory / file_name for directory in _DEVKIT_DIRECTORIES)
    return next((path for path in candidates if path.is_file()), None)


def _has_class_directories(root: Path) -> bool:
    if not root.is_dir():
        return False
    splits = match_sibling_splits(child.name for child in list_subdirectories(root))
    return {"train", "test"} <= set(splits.values()) and all(
        list_subdirectories(_find_image_parent(root, name) / name) for name in splits
    )


def _has_images(root: Path) -> bool:
    return (root / "cars_train").is_dir() and root.resolve().name != "cars_train"


def _find_image_parent(root: Path, name: str) -> Path:
    """Return the parent of the image directory ``name``. Unzipping often gives ``name/name/``."""
    return root / name if (root / name / name).is_dir() else root


def _read_mat(root: Path, file_name: str) -> dict[str, Any]:
    path = _find_annotation(root, file_name)
    if path is None:
        raise UserError(f"{file_name} is missing: put it in {root} or in its devkit/ directory")
    try:
        return mat4py.loadmat(str(path))
    except Exception as error:  # mat4py propagates the errors of zlib and struct.
        raise UserError(f"{path} is damaged or is not a MATLAB 5 file: copy it again") from error


def _read_devkit(root: Path) -> ImageTable:
    require_car_labels(root)
    classes = tuple(_read_mat(root, "cars_meta.mat")["class_names"])
    records = []
    for split, annotation_file in _ANNOTATION_FILES.items():
        columns = _read_mat(root, annotation_file)["annotations"]
        if "class" not in columns:
            raise UserError(f"{annotation_file} in {root} holds no labels: get the labelled file")
        directory = _find_image_parent(root, f"cars_{split}") / f"cars_{split}"
        records += [
            ImageRecord(str(directory / file_name), classes[class_id - 1], split)
            for file_name, class_id in zip(columns["fname"], columns["class"], strict=True)
        ]
    return ImageTable(records, classes, root, "Stanford Cars with its devkit")


def _read_merged(root: Path) -> ImageTable:
    content = _read_mat(root, _MERGED_FILE)
    columns = content["annotations"]
    classes = tuple(content["class_names"])
    parent = _find_image_parent(root, "car_ims")
    rows = zip(columns["relative_im_path"], columns["class"], columns["test"], strict=True)
    records = [
        ImageRecord(str(parent / path), classes[class_id - 1], "test" if is_test else "train")
        for path, class_id, is_test in rows
    ]
    return ImageTable(records, classes, root, "Stanford Cars")
