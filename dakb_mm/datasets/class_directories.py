"""Parses one directory per class, with the splits above the classes, below them, or absent."""

from pathlib import Path
from typing import NamedTuple

from ..images import SPLITS, ImageTable
from ..utils.errors import UserError
from .annotations import Annotation, ParsedLayout
from .file_tree import Directory, scan_directory
from .names import (
    SPLIT_ALIASES,
    UNLABELLED,
    canonicalize_name,
    is_storage_name,
    is_unlabelled_name,
    match_sibling_splits,
    normalize_class_name,
    parse_split_name,
)
from .summary import describe_skipped_files

# The values of --label-column that choose between two levels of directories.
CLASS_LEVELS = ("outer", "inner")
_OUTER_ADVICE = "if it is a class, give --label-column outer"


class NoClassDirectoriesError(UserError):
    """No directory name can be a class."""


class _ClassDirectory(NamedTuple):
    label: str
    directory: Directory
    split: str = ""


def read_class_directories(root: Path) -> ImageTable:
    """Scan ``root`` and return its images, labelled by their directories."""
    tree = scan_directory(root)
    return parse_class_directories(tree).to_image_table(tree)


def parse_class_directories(tree: Directory, level: str | None = None) -> ParsedLayout:
    """Give each image the class and split of its directories.

    The subdirectories of a class belong to that class.

    Args:
        tree: The scanned data root.
        level: One of ``CLASS_LEVELS``. If it is None, an ambiguous tree raises ``UserError``.

    Returns:
        An annotation for each image that is in a class directory.
    """
    root = unwrap_directory(tree)
    classes, description = _find_class_directories(root, level)
    if not classes or (len(classes) == 1 and is_storage_name(classes[0].label)):
        hint = f"if this is one class, try {root.path.resolve().parent}; " if root.images else ""
        skipped = "".join(describe_skipped_files(list(tree.iter_other_files()), [])[:1])
        raise NoClassDirectoriesError(
            f"no class directories with images in {root.path}: {hint}--data-root takes an unpacked "
            "directory with a subdirectory for each class, or a table of path and label. Classes "
            "are not read from file names. "
            f"For unlabelled images, use `dakb label`. {skipped}".strip()
        )
    if level == "inner":
        classes = [inner for outer in classes for inner in _find_innermost(outer)]
        description += ", with the innermost directories as the classes"
    elif level is None:
        _require_unambiguous_level(classes)
    annotations = [
        Annotation(path, label, split)
        for label, directory, split in classes
        for path in directory.iter_images()
    ]
    return ParsedLayout(root.path, annotations, description)


def unwrap_directory(directory: Directory) -> Directory:
    """Descend through directories that hold only one directory, as unzipping leaves them."""
    while True:
        children = _list_labelled_children(directory)
        if len(children) != 1 or not children[0].children:
            return directory
        child = children[0]
        if child.name.lower() in SPLIT_ALIASES and len(set(_match_splits(child).values())) < 2:
            return directory
        directory = child


def is_unlabelled_pool(tree: Directory) -> bool:
    """Return whether no top-level directory of ``tree`` has a name that could be a class."""
    children = _list_labelled_children(unwrap_directory(tree))
    return all(is_storage_name(child.name) for child in children)


def _find_class_directories(
    root: Directory, level: str | None
) -> tuple[list[_ClassDirectory], str]:
    """Return the class directories, and a description of their layout."""
    classes = _find_classes_above_splits(root)
    if classes:
        return classes, "class directories that hold split directories"
    splits = _find_split_directories(root, level)
    if not splits:
        classes = [_ClassDirectory(child.name, child) for child in _list_labelled_children(root)]
        return classes, "one directory for each class"
    classes = _find_classes_below_splits(splits)
    labelled_splits = {entry.split for entry in classes}
    listing = ", ".join(
        f"{directory.name}/ is {split if split in labelled_splits else UNLABELLED}"
        for directory, split in splits.items()
    )
    return classes, f"split directories that hold class directories ({listing})"


def _list_labelled_children(directory: Directory) -> list[Directory]:
    return [child for child in directory.children if not is_unlabelled_name(child.name)]


def _get_name_key(directory: Directory) -> str:
    return normalize_class_name(directory.name).casefold()


def _get_inner_class_keys(directory: Directory) -> set[str]:
    """Return the name keys of the subdirectories that could be classes."""
    children = _list_labelled_children(unwrap_directory(directory))
    return {_get_name_key(child) for child in children if not is_storage_name(child.name)}


def _match_splits(directory: Directory) -> dict[Directory, str]:
    """Return the subdirectories whose names are splits, with those splits."""
    splits = match_sibling_splits(child.name for child in _list_labelled_children(directory))
    return {child: splits[child.name] for child in directory.children if child.name in splits}


def _find_classes_above_splits(root: Directory) -> list[_ClassDirectory]:
    """Parse the layout ``class/split/``. Return an empty list if ``root`` has another."""
    inner_splits = {
        child: _match_splits(unwrap_directory(child)) for child in _list_labelled_children(root)
    }
    outer_splits = _match_splits(root)
    # A single split name among several directories is a class, as in vehicles/{bus,train}.
    split_parents = [
        child
        for child, splits in inner_splits.items()
        if len(splits) >= min(2, len(_list_labelled_children(unwrap_directory(child)))) > 0
    ]
    distinct_splits = {split for splits in inner_splits.values() for split in splits.values()}
    if any(parent.images for parent in split_parents):
        distinct_splits.add("train")
    if (
        len(distinct_splits) < 2
        or 2 * len(outer_splits) > len(inner_splits)
        or outer_splits.keys() >= set(split_parents)
    ):
        return []
    if len(split_parents) < len(inner_splits):
        for parent in split_parents:
            if any(len(_get_inner_class_keys(child)) > 1 for child in inner_splits[parent]):
                raise UserError(
                    f"{parent.path} is either one class or a whole dataset with its own splits: "
                    "give it as --data-root, or give every class the same split directories"
                )
    classes = []
    for child, splits in inner_splits.items():
        unwrapped = unwrap_directory(child) if splits else child
        # Whatever is outside the split directories is training data.
        others = [inner for inner in _list_labelled_children(unwrapped) if inner not in splits]
        images = child.images + (unwrapped.images if unwrapped is not child else [])
        remainder = Directory(child.path, images, children=others)
        classes.append(_ClassDirectory(child.name, remainder, "train"))
        classes += [_ClassDirectory(child.name, inner, split) for inner, split in splits.items()]
    return [entry for entry in classes if entry.split != UNLABELLED]


def _find_split_directories(root: Directory, level: str | None) -> dict[Directory, str]:
    """Return the subdirectories of ``root`` with their splits, or nothing if they are classes."""
    splits = _match_splits(root)
    labelled = {child: split for child, split in splits.items() if split != UNLABELLED}
    others = [child for child in _list_labelled_children(root) if child not in splits]

    # Without subdirectories, train/ may be a class: images of trains.
    if not any(child.children for child in labelled):
        if level == "outer":
            return {}
        if labelled and not others:
            return splits
        evaluation = [child for child, split in labelled.items() if split != "train"]
        if evaluation and ("train" not in labelled.values() or len(labelled) > len(others)):
            raise UserError(
                f"{evaluation[0].path} is either a class or a split with no labels: "
                f"{_OUTER_ADVICE}; if not, rename it to {UNLABELLED}"
            )
        return {}
    if others and level != "outer":
        raise UserError(
            f"{others[0].path} lies beside {next(iter(labelled)).name}/, so it is neither a split "
            f"nor a class: move it into a split or out of the directory, or, {_OUTER_ADVICE}"
        )
    for split in SPLITS:
        matches = [child for child in labelled if labelled[child] == split and child.children]
        if len(matches) > 1 and not all(parse_split_name(child.name) for child in matches):
            raise UserError(f"{matches[0].path} and {matches[1].path} are both {split}: merge them")
    return {} if others else splits


def _find_classes_below_splits(splits: dict[Directory, str]) -> list[_ClassDirectory]:
    """Parse the layout ``split/class/``."""
    classes: list[_ClassDirectory] = []
    for split in SPLITS:
        known_keys = {_get_name_key(entry.directory) for entry in classes}
        for directory in splits:
            if splits[directory] == split:
                children = _find_split_classes(directory, known_keys)
                classes += [_ClassDirectory(child.name, child, split) for child in children]
    return classes


def _find_split_classes(directory: Directory, known_keys: set[str]) -> list[Directory]:
    """Return one split's class directories. ``known_keys`` are the classes of earlier splits."""
    children = _list_labelled_children(directory)
    if known_keys & set(map(_get_name_key, children)):
        # A wrapper beside the classes, as in test/test/, holds no labels.
        return [
            child
            for child in children
            if _get_name_key(child) in known_keys or child.name != directory.name
        ]
    if len(children) == 1:
        name = children[0].name
        is_wrapper = name == directory.name or parse_split_name(name) or is_storage_name(name)
        if known_keys or is_wrapper or _get_inner_class_keys(children[0]):
            return _find_split_classes(children[0], known_keys)
    if not known_keys:
        return children
    for child in children:
        if not is_storage_name(child.name):
            raise UserError(
                f"{directory.path} has none of the training classes, so {child.name}/ is either a "
                "misnamed class or no class: rename the directories to match, or "
                f"{directory.name}/ to {UNLABELLED}"
            )
    return []


def _require_unambiguous_level(classes: list[_ClassDirectory]) -> None:
    """Raise ``UserError`` if the directories may contain the classes instead of being them."""
    non_empty = [entry for entry in classes if entry.directory.images or entry.directory.children]
    first_split = [entry.directory for entry in non_empty if entry.split == non_empty[0].split]
    sibling_keys = set(map(_get_name_key, first_split))
    subdivided = []
    for directory in first_split:
        inner_keys = _get_inner_class_keys(directory)
        if len(inner_keys & (sibling_keys - {_get_name_key(directory)})) > 1:
            raise UserError(
                f"{directory.path} holds the classes that lie beside it, so it is a split or a "
                f"copy: move it out of the directory, or, {_OUTER_ADVICE}"
            )
        if canonicalize_name(directory.name) in ("images", "imgs", "jpegimages"):
            raise NoClassDirectoriesError(
                f"{directory.path} names no class: give a table of path and label, or, "
                f"{_OUTER_ADVICE}"
            )
        if len(inner_keys) > 1 and 2 * len(directory.images) < len(list(directory.iter_images())):
            subdivided.append(directory)
    if subdivided and 2 * len(subdivided) >= len(first_split):
        innermost = _find_innermost(_ClassDirectory("", subdivided[0]))
        outer = ", ".join(repr(directory.name) for directory in first_split[:2])
        inner = ", ".join(repr(entry.label) for entry in innermost[:2])
        raise UserError(
            f"the classes in {first_split[0].path.parent} are either {outer}... (--label-column "
            f"outer) or {inner}... (--label-column inner): give one of these flags or, if the "
            "outer directories are splits, name them train, val and test"
        )


def _find_innermost(entry: _ClassDirectory) -> list[_ClassDirectory]:
    """Return the deepest directories at or below ``entry`` whose names could be classes."""
    children = _list_labelled_children(entry.directory)
    has_only_storage = all(is_storage_name(child.name) for child in children)
    if has_only_storage and not _get_inner_class_keys(entry.directory):
        return [entry]
    return [
        inner
        for child in children
        for inner in _find_innermost(_ClassDirectory(child.name, child, entry.split))
    ]
