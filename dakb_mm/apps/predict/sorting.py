"""Copies or links images into one directory for each class, in the layout that training reads."""

import os
import re
import shutil
from collections import Counter
from pathlib import Path

from ...apis.predictor import Prediction
from ...datasets.file_tree import is_system_file, scan_directory
from ...datasets.names import is_unlabelled_name
from ...images.identity import compute_short_digest
from ...utils.errors import UserError
from ...utils.files import compute_file_digest, write_atomically

REVIEW_DIRECTORY_NAME = "_to_review"
_INVALID_CHARACTERS = re.compile(r'[\x00-\x1f/\\<>:"|?*]|[. ]$' if os.name == "nt" else r"[\x00/]")
_MAX_NAME_BYTES = 255
_MAX_PREFIX_LENGTH = 50


class ImageSorter:
    """Sorts images by predicted class. An image already in the output directory is not moved.

    Args:
        output_directory: The parent of the class directories.
        input_paths: The files and directories to be sorted. None may be in ``output_directory``.
        link: Whether to create symbolic links instead of copies.
    """

    def __init__(self, output_directory: Path, input_paths: list[str], link: bool = False) -> None:
        for path in input_paths:
            if _to_absolute_path(path).resolve().is_relative_to(output_directory.resolve()):
                raise UserError(
                    f"{path} is inside {output_directory}: give --sort-into another directory"
                )
        output_directory.mkdir(parents=True, exist_ok=True)
        self._output_directory = output_directory
        self._link = link
        self._counts = Counter[str]()
        tree = scan_directory(output_directory)
        files = filter(Path.is_file, map(Path, [*tree.iter_images(), *tree.iter_other_files()]))
        self._existing_digests = Counter(map(compute_file_digest, files))

    def add_image(self, path: str, prediction: Prediction) -> None:
        """Copy or link the image at ``path`` into its class's directory or the review one."""
        source = _to_absolute_path(path)
        if not (os.access(source, os.R_OK) and source.is_file()):
            return
        if self._existing_digests:
            digest = compute_file_digest(source)
            if self._existing_digests[digest]:
                self._existing_digests[digest] -= 1  # Byte-identical inputs each get one copy.
                self._counts["existing"] += 1
                return
        needs_review = prediction.unfamiliar or prediction.decision == "review"
        label = None if needs_review else prediction.label
        name = REVIEW_DIRECTORY_NAME if label is None else _to_directory_name(label)
        directory = self._output_directory / name
        directory.mkdir(exist_ok=True)
        target = directory / source.name
        while os.path.lexists(target) or is_system_file(target.name):
            prefix = source.stem.lstrip(".")[:_MAX_PREFIX_LENGTH]
            path_hash = compute_short_digest(os.fsencode(source / target.name))[:8]
            target = directory / f"{prefix}_{path_hash}{source.suffix}"
        if self._link:
            target.symlink_to(source.resolve())
        else:
            with write_atomically(target) as temporary_path:
                shutil.copyfile(source, temporary_path)
            os.utime(target, ns=(source.stat().st_atime_ns, source.stat().st_mtime_ns))
        self._counts["review" if label is None else "sorted"] += 1

    def format_summary(self) -> str:
        """Return the numbers of images that were sorted, left for review and already present."""
        return (
            f"Sorted {self._counts['sorted']} images by class, and put {self._counts['review']} in "
            f"{self._output_directory / REVIEW_DIRECTORY_NAME}. "
            f"{self._counts['existing']} were there from before."
        )


def _to_directory_name(class_name: str) -> str:
    """Return the class name, sanitised if the file system rejects it or training would skip it."""
    is_skipped = not class_name or is_system_file(class_name) or is_unlabelled_name(class_name)
    is_too_long = len(os.fsencode(class_name)) > _MAX_NAME_BYTES
    if not (is_skipped or is_too_long or _INVALID_CHARACTERS.search(class_name)):
        return class_name
    prefix = _INVALID_CHARACTERS.sub("_", class_name).lstrip(".")[:_MAX_PREFIX_LENGTH]
    return f"{prefix} (class {compute_short_digest(os.fsencode(class_name))[:8]})".strip()


def _to_absolute_path(path: str) -> Path:
    # Path.expanduser raises an error for a file name such as "~x.jpg".
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111
