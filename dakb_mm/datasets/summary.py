"""Describes how a dataset was read, for printing."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from ..images import ImageTable

_MAX_LISTED_DIRECTORIES = 5


def count_class_images(table: ImageTable) -> dict[str, dict[str, int]]:
    """Return the image count by class name, then by each split that the data has."""
    counters = {
        split: Counter(record.label for record in records)
        for split, records in table.splits.items()
    }
    return {name: {split: counters[split][name] for split in counters} for name in table.classes}


def describe_table(table: ImageTable) -> list[str]:
    """Return lines that give the layout, the counts of each class, and the unused files."""
    lines = [f"Read {table.root} as {table.layout}." if table.layout else f"Read {table.root}."]
    directories = {
        record.name.rpartition(os.sep)[0] for record in table.rows if record.label is not None
    }
    if directories:
        common_path = os.path.commonpath(list(map(os.path.abspath, directories)))
        lines.append(f"The images are in {common_path}.")

    class_lines = [
        _format_row(counts.values(), name)
        for name, counts in count_class_images(table).items()
        if any(counts.values())
    ]
    lines.append(_format_row(table.splits, "class"))
    lines += class_lines
    lines.append(_format_row(map(len, table.splits.values()), f"in {len(class_lines)} classes"))

    groups = [record.group for record in table.rows if record.group]
    if groups:
        lines.append(f"{len(groups)} images are in {len(set(groups))} groups.")
    unlabelled = table.unlabelled
    if unlabelled:
        lines.append(
            f"{len(unlabelled)} image(s) are unlabelled and excluded, such as {unlabelled[0].name}."
        )
    return lines + describe_skipped_files(
        table.unsupported_files, [record.name for record in table.rows]
    )


def _format_row(values: Iterable[object], name: str) -> str:
    # The name comes last, so that its display width cannot misalign the columns.
    return "".join(f"{value:>7}" for value in values) + f"  {name}"


def describe_skipped_files(skipped_paths: list[str], image_paths: list[str]) -> list[str]:
    """Count the skipped files by suffix, and name the directories that gave no image.

    Args:
        skipped_paths: The files that were not read.
        image_paths: The files that were read.

    Returns:
        Up to two lines, or none if no file was skipped.
    """
    if not skipped_paths:
        return []
    image_stems = {path.rpartition(".")[0] for path in image_paths}
    unpaired_paths = [path for path in skipped_paths if path.rpartition(".")[0] not in image_stems]
    counts = Counter(Path(path).suffix.lower() for path in skipped_paths)
    unpaired_counts = Counter(Path(path).suffix.lower() for path in unpaired_paths)
    parts = []
    for suffix, count in counts.most_common():
        part = f"{count} {suffix or 'with no suffix'}"
        if unpaired_counts[suffix] < count:
            part += f" ({unpaired_counts[suffix]} with no image of the same name)"
        parts.append(part)
    lines = [f"Skipped {len(skipped_paths)} other file(s): {', '.join(parts)}."]

    image_directories = map(Path, {path.rpartition(os.sep)[0] for path in image_paths})
    ancestors = {path for parent in image_directories for path in (parent, *parent.parents)}
    imageless = sorted({Path(path).parent for path in skipped_paths} - ancestors)
    if imageless:
        listing = ", ".join(map(str, imageless[:_MAX_LISTED_DIRECTORIES]))
        lines.append(f"Skipped {len(imageless)} directory(s) with no readable image: {listing}")
    return lines
