"""Training, validation and test splits without leakage between them."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..utils.errors import UserError
from .duplicates import find_originals, group_related_images
from .table import ImageRecord, ImageTable, inspect_images

_MAX_LISTED = 10


class Exclusion(NamedTuple):
    """A record that is not used, with a reason that follows its name in a message."""

    record: ImageRecord
    reason: str


class Splits(NamedTuple):
    """The records of each split, and those that were excluded to prevent leakage."""

    train: list[ImageRecord]
    val: list[ImageRecord]
    test: list[ImageRecord]
    exclusions: list[Exclusion]


def split_images(
    table: ImageTable, holdout: float = 0.0, seed: int = 0, seen: Sequence[ImageRecord] = ()
) -> Splits:
    """Split a table so that no evaluation image is in the training split or in ``seen``.

    Args:
        table: The images.
        holdout: The fraction of each class to validate on, if the table has no validation split.
        seed: The seed of the hold-out.
        seen: The images that the model has already been trained on.

    Returns:
        The three splits and the excluded records.
    """
    splits = table.splits
    train, train_exclusions = exclude_evaluation_images(table)
    val, val_exclusions = exclude_seen_images(splits.get("val", []), seen)
    test, test_exclusions = exclude_seen_images(splits.get("test", []), seen)
    if holdout and "val" not in splits:
        train, val = split_holdout(train, holdout, seed, seen)
    return Splits(train, val, test, train_exclusions + val_exclusions + test_exclusions)


def exclude_evaluation_images(table: ImageTable) -> tuple[list[ImageRecord], list[Exclusion]]:
    """Remove from the training split the duplicates and groups of validation and test images.

    Returns:
        The remaining training records, and the exclusions.
    """
    splits = table.splits
    train = splits.get("train", [])
    evaluation = splits.get("val", []) + splits.get("test", [])
    originals = dict(zip(train, find_originals(train, evaluation), strict=True))
    by_group = {record.group: original for record, original in originals.items() if original}
    by_group |= {record.group: record for record in evaluation}
    kept = []
    excluded = []
    for record, original in originals.items():
        if original:
            excluded.append(Exclusion(record, f"is a copy of {original.name} in {original.split}"))
        elif record.group and record.group in by_group:
            other = by_group[record.group]
            excluded.append(Exclusion(record, f"shares a group with {other.name} in {other.split}"))
        else:
            kept.append(record)
    return kept, excluded


def exclude_seen_images(
    records: Sequence[ImageRecord], seen: Sequence[ImageRecord]
) -> tuple[list[ImageRecord], list[Exclusion]]:
    """Remove the duplicates of ``seen``, the images that the model has been trained on.

    Returns:
        The remaining records, and the exclusions.
    """
    pairs = list(zip(records, find_originals(records, seen), strict=True))
    reason = "is an image that the model was trained on"
    kept = [record for record, original in pairs if not original]
    return kept, [Exclusion(record, reason) for record, original in pairs if original]


def format_exclusions(exclusions: Sequence[Exclusion]) -> list[str]:
    """Return message lines that count the exclusions and list the first ten."""
    if not exclusions:
        return []
    lines = [f"Left out {len(exclusions)} image(s):"]
    lines += [f"  {record.name} {reason}" for record, reason in exclusions[:_MAX_LISTED]]
    if len(exclusions) > _MAX_LISTED:
        lines.append(f"  and {len(exclusions) - _MAX_LISTED} more")
    return lines


def split_holdout(
    records: Sequence[ImageRecord], fraction: float, seed: int, seen: Sequence[ImageRecord] = ()
) -> tuple[list[ImageRecord], list[ImageRecord]]:
    """Draw a stratified, grouped hold-out.

    The selection depends on the files' contents, so renaming or moving them does not change it.
    Related images (see ``group_related_images``) stay together and count as one. Each class keeps
    at least one group and, if it has two, contributes at least one to the hold-out.

    Args:
        records: The images to split.
        fraction: The approximate fraction of each class to hold out.
        seed: The seed of the selection.
        seen: The images that the model has been trained on, which are never held out.

    Returns:
        The remaining records, and the held-out records.
    """
    if not 0 < fraction < 1:
        raise UserError(f"holdout must be a fraction between 0 and 1, not {fraction!r}")
    groups = group_related_images(records)
    originals = find_originals(records, seen)
    seen_groups = {group for group, original in zip(groups, originals, strict=True) if original}
    labels: dict[int, set[str | None]] = defaultdict(set)
    sort_keys: dict[int, bytes] = {}
    for group, record, identity in zip(groups, records, inspect_images(records), strict=True):
        labels[group].add(record.label)
        sort_key = hashlib.sha256(f"{seed} {identity.digest}".encode()).digest()
        sort_keys[group] = min(sort_key, sort_keys.get(group, sort_key))

    remaining = Counter(label for group_labels in labels.values() for label in group_labels)
    quota = Counter({label: max(1, round(fraction * count)) for label, count in remaining.items()})
    held_out = set()
    for group in sorted(sort_keys.keys() - seen_groups, key=sort_keys.__getitem__):
        if all(quota[label] > 0 and remaining[label] > 1 for label in labels[group]):
            held_out.add(group)
            quota.subtract(labels[group])
            remaining.subtract(labels[group])
    pairs = list(zip(records, groups, strict=True))
    kept = [record for record, group in pairs if group not in held_out]
    return kept, [record for record, group in pairs if group in held_out]
