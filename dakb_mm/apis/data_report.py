"""Validates a dataset for ``dakb data check``."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path

from ..datasets.custom.own_images import read_image_table
from ..datasets.summary import count_class_images, describe_table
from ..images import ImageRecord, group_duplicates, group_similar_images, inspect_images


@dataclass
class DataReport:
    """The result of ``inspect_data``.

    Attributes:
        summary: Lines that describe how the data was read.
        counts: The image count by class name, then by split.
        unusable: The cause, by path, for each image that cannot be decoded.
        unlabelled: The paths of the images that have no label.
        duplicates: Each set of duplicates of one image.
        leaking_groups: The images of each named group that spans several splits.
        similar_images: Each set of images that spans several splits and is similar, though not
            verified as duplicates.
    """

    summary: list[str]
    counts: dict[str, dict[str, int]]
    unusable: dict[str, str]
    unlabelled: list[str]
    duplicates: list[list[ImageRecord]]
    leaking_groups: dict[str, list[ImageRecord]]
    similar_images: list[list[ImageRecord]]

    @property
    def leaks(self) -> list[list[ImageRecord]]:
        """The sets of duplicates that span several splits."""
        return list(filter(_has_several_splits, self.duplicates))

    @property
    def conflicts(self) -> list[list[ImageRecord]]:
        """The sets of duplicates that span several classes."""
        return [images for images in self.duplicates if len({image.label for image in images}) > 1]


def inspect_data(root: str | Path, label_column: str | None = None) -> DataReport:
    """Count, decode and compare all labelled images of a dataset.

    Args:
        root: A directory, an annotation table or a benchmark.
        label_column: Selects the labels where the data is ambiguous, as ``--label-column`` does.

    Returns:
        The report.
    """
    table = read_image_table(Path(root).expanduser(), label_column)
    images = [image for split_images in table.splits.values() for image in split_images]
    inspect_images(images)
    usable = [image for image in images if not image.problem]
    first_indices = group_duplicates(usable)
    distinct = [usable[index] for index in sorted(set(first_indices))]
    duplicate_sets = _group_by(first_indices, usable).values()
    similar_sets = _group_by(group_similar_images(inspect_images(distinct)), distinct).values()
    named_groups = _group_by((image.group for image in images), images)
    return DataReport(
        summary=describe_table(table),
        counts=count_class_images(table),
        unusable={image.name: image.problem for image in images if image.problem},
        unlabelled=[image.name for image in table.unlabelled],
        duplicates=[members for members in duplicate_sets if len(members) > 1],
        leaking_groups={
            str(name): members
            for name, members in named_groups.items()
            if name and _has_several_splits(members)
        },
        similar_images=list(filter(_has_several_splits, similar_sets)),
    )


def _group_by(
    keys: Iterable[Hashable], images: list[ImageRecord]
) -> dict[Hashable, list[ImageRecord]]:
    groups = defaultdict(list)
    for key, image in zip(keys, images, strict=True):
        groups[key].append(image)
    return groups


def _has_several_splits(images: list[ImageRecord]) -> bool:
    return len({image.split for image in images}) > 1
