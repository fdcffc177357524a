"""Imports the labels of a reviewed table of predictions into the annotation store."""

from pathlib import Path

from ...images import inspect_images
from ...utils.errors import UserError
from ..file_tree import make_path_normalizer, scan_directory
from ..names import get_class_name_key, normalize_class_name
from .annotation_store import AnnotationStore
from .image_finder import ImageFinder
from .own_images import read_source_table
from .table_layout import parse_tables
from .table_parser import read_annotation_table


def import_labels(reviewed_path: Path, root: Path, label_column: str | None = None) -> list[str]:
    """Store all labels of a reviewed table, or none of them if it has an error.

    Args:
        reviewed_path: A table with a column of images and a column named ``label``.
        root: The data root whose store is updated.
        label_column: How to read the data root's labels: see ``read_image_table``.

    Returns:
        Lines that describe the changes.
    """
    source_table = read_source_table(root, label_column, allow_unlabelled=True)
    store = AnnotationStore(root)
    finder = ImageFinder(store.directory, lambda: scan_directory(store.directory))
    reviewed = read_annotation_table(reviewed_path, finder)
    if reviewed is None or "label" not in reviewed.canonical_names:
        raise UserError(f"{reviewed_path} needs a column of images in {root}, and one named label")
    annotations = parse_tables([reviewed], finder, "label").annotations
    labelled = [annotation for annotation in annotations if annotation.label]
    if not labelled:
        raise UserError(f"{reviewed_path} has no labels: fill in its column named label")

    stored = store.find(source_table.rows)
    normalize_path = make_path_normalizer()
    by_path = {normalize_path(image.path): image for image in source_table.rows}
    for annotation in labelled:
        if normalize_path(annotation.path) not in by_path:
            raise UserError(
                f"{reviewed_path} labels {annotation.path}, which is not among the images of {root}"
            )
    images = [by_path[normalize_path(annotation.path)] for annotation in labelled]
    inspect_images(images)

    known_names = [*(record.label for record in store.read()), *source_table.classes]
    names_by_key = {get_class_name_key(name): name for name in known_names}
    # Rows that a person chose to fill in are not a random sample.
    is_complete = len(labelled) == len(annotations)
    added = {}
    lines = []
    for image, annotation in zip(images, labelled, strict=True):
        name = normalize_class_name(annotation.label)
        label = names_by_key.setdefault(get_class_name_key(name), name)
        if image in stored and stored[image].label == label:
            continue
        current = stored[image].apply_to(image) if image in stored else image
        is_randomly_sampled = current.is_randomly_sampled if current.label else is_complete
        added[image] = store.create_record(image, label, bool(current.label), is_randomly_sampled)
        if current.label not in (None, label):
            lines.append(f"{image.name} was {current.label}, and is now {label}.")
    store.update_records([stored[image] for image in added if image in stored], added.values())
    return [*lines, f"Imported {len(added)} label(s) into {store.path}."]
