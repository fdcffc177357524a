"""Lists the images below a directory, ignoring system files and this package's outputs."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..utils.errors import UserError
from ..utils.files import list_unmodified_outputs
from .summary import describe_skipped_files

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".jp2", ".avif", ".heic", ".heif"),
)
_SYSTEM_NAMES = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")
# The images that `dakb explain` writes.
_EXPLANATION_PATTERN = re.compile(r"-[0-9a-f]{8}\.png$")


@dataclass(eq=False)
class Directory:
    """A node of a scanned file tree.

    Attributes:
        path: The directory.
        images: The paths of the images directly inside it.
        other_paths: The paths of the other files directly inside it.
        children: The subdirectories that have an image at any depth.
        imageless_children: The other subdirectories.
    """

    path: Path
    images: list[str] = field(default_factory=list)
    other_paths: list[str] = field(default_factory=list)
    children: list["Directory"] = field(default_factory=list)
    imageless_children: list["Directory"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.path.name

    def iter_images(self) -> Iterator[str]:
        """Yield the path of each image, recursively."""
        yield from self.images
        for child in self.children:
            yield from child.iter_images()

    def iter_other_files(self) -> Iterator[str]:
        """Yield the path of each file that is not an image, recursively."""
        yield from self.other_paths
        for child in self.children + self.imageless_children:
            yield from child.iter_other_files()


def is_image_name(name: str) -> bool:
    """Return whether ``name`` ends with the suffix of a supported image format."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_system_file(name: str) -> bool:
    """Return whether a file or directory is hidden, or created by an operating system or tool."""
    return name.startswith(".") or name in _SYSTEM_NAMES


def scan_directory(
    path: Path,
    excluded: frozenset[str] = frozenset(),
    should_enter: Callable[[Path], bool] = lambda _: True,
) -> Directory:
    """List a directory recursively, in sorted order.

    Args:
        path: The directory.
        excluded: The real paths of subdirectories to skip.
        should_enter: A subdirectory is skipped if this returns False for it.

    Returns:
        The file tree.
    """
    directory = Directory(path)
    with os.scandir(path) as entries:
        is_directory = {entry.name: entry.is_dir() for entry in entries}
    excluded |= {os.path.realpath(path)}  # A symbolic link may form a cycle.
    output_names = list_unmodified_outputs(path)
    has_explanations = "explanations.html" in is_directory
    prefix = str(path / "_")[:-1]
    for name in sorted(is_directory):
        is_output = name in output_names or (has_explanations and _EXPLANATION_PATTERN.search(name))
        if is_system_file(name) or is_output:
            continue
        if not is_directory[name]:
            files = directory.images if is_image_name(name) else directory.other_paths
            files.append(prefix + name)
            continue
        child_path = path / name
        if not should_enter(child_path) or os.path.realpath(child_path) in excluded:
            continue
        if _is_work_dir(child_path):
            continue
        child = scan_directory(child_path, excluded, should_enter)
        if child.images or child.children:
            directory.children.append(child)
        else:
            directory.imageless_children.append(child)
    return directory


def _is_work_dir(path: Path) -> bool:
    marker_sets = ([".dakb_run.json"], ["config.py", "last_checkpoint"])
    return any(all(os.path.lexists(path / name) for name in markers) for markers in marker_sets)


def find_images(
    inputs: list[str], excluded_directory: str | None = None
) -> tuple[list[str], list[str]]:
    """Expand files and directories into image paths. Raise ``UserError`` if there are none.

    Args:
        inputs: Files, which are returned unchanged, and directories, which are scanned.
        excluded_directory: A subdirectory to skip.

    Returns:
        The image paths, and lines that describe the skipped files.
    """
    excluded = frozenset([os.path.realpath(excluded_directory)] if excluded_directory else [])
    image_paths: list[str] = []
    other_paths: list[str] = []
    for name in inputs:
        path = Path(name).expanduser()
        tree = scan_directory(path, excluded) if path.is_dir() else Directory(path, [name])
        image_paths += sorted(tree.iter_images())
        other_paths += tree.iter_other_files()
    skipped_lines = describe_skipped_files(other_paths, image_paths)
    if not image_paths:
        advice = " ".join(["give image files or directories of them.", *skipped_lines[:1]])
        raise UserError(f"no images in {', '.join(inputs)}: {advice}")
    return image_paths, skipped_lines


def list_images(inputs: list[str], excluded_directory: str | None = None) -> list[str]:
    """Return only the image paths of ``find_images``."""
    return find_images(inputs, excluded_directory)[0]


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the immediate subdirectories in sorted order, without system directories."""
    paths = directory.iterdir()
    return sorted(path for path in paths if not is_system_file(path.name) and path.is_dir())


def find_root(start: Path, is_root: Callable[[Path], bool], missing_message: str) -> Path:
    """Find a dataset's root at ``start``, or up to two levels below or above it.

    Args:
        start: The path that the user gave.
        is_root: Recognises the root.
        missing_message: The message of the ``UserError`` if there is no root.

    Returns:
        The root directory.
    """
    if not start.is_dir():
        raise UserError(missing_message)
    if is_root(start):
        return start
    roots = [
        path
        for path in (*start.glob("*/"), *start.glob("*/*/"))
        if not any(map(is_system_file, path.relative_to(start).parts)) and is_root(path)
    ]
    outermost = sorted(path for path in roots if path.parent not in roots)
    if len(outermost) > 1:
        raise UserError(f"both {outermost[0]} and {outermost[1]} fit: give one as --data-root")
    for path in (*outermost, *start.resolve().parents[:2]):
        if is_root(path):
            return path
    raise UserError(missing_message)


def make_path_normalizer() -> Callable[[str], str]:
    """Return a function that maps equivalent file paths to one key, caching each directory."""
    resolve_directory = functools.cache(os.path.realpath)

    def normalize_path(path: str) -> str:
        directory, separator, name = path.rpartition(os.sep)
        return f"{resolve_directory(directory + separator)}{os.sep}{name}"

    return normalize_path


def get_parent(path: str) -> str:
    """Return the text before the last separator of ``path``, without building a ``Path``."""
    return path.rpartition(os.sep)[0]
