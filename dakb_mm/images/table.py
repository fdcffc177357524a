"""The table of a data set's images, whose records inspect their sources at most once."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from ..utils.errors import UserError
from .identity import ImageIdentity, inspect_source
from .sources import ImageSource

SPLITS = ("train", "val", "test")
_THREAD_COUNT = min(8, os.cpu_count() or 1)
_CHUNK_SIZE = 256

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(eq=False)
class ImageRecord:
    """One image with its annotation.

    Records compare and hash by object identity, since two records may hold the same image.

    Attributes:
        source: The image.
        label: The class name, or None if the image is unlabelled.
        split: The split that the data set assigns. A hold-out does not change it.
        group: The specimen, patient or scene that the image belongs to, if any.
        recorded: The identity that a checkpoint stored. ``source`` is then the image's path at that
            time, or ``''``, and is read only for pixel verification against a similar image.
        is_confirmed: Whether someone has reviewed the label, which is then never reported as a
            label-error candidate.
        is_randomly_sampled: False if active learning selected the image, which makes it a biased
            sample for estimating accuracy.
    """

    source: ImageSource
    label: str | None = None
    split: str = "train"
    group: str = ""
    recorded: ImageIdentity | None = field(default=None, repr=False)
    is_confirmed: bool = False
    is_randomly_sampled: bool = True
    _inspection: tuple[ImageIdentity, str] | None = field(default=None, init=False, repr=False)

    def copy_with_label(self, label: str, **changes: Any) -> "ImageRecord":
        """Return a copy with ``label`` and ``changes``, whose identity is fixed from now on."""
        record = replace(self, label=label, recorded=self.identity, **changes)
        record._inspection = self._inspection
        return record

    @property
    def path(self) -> str:
        """The file path, which is empty if the source is not a path."""
        return os.fspath(self.source) if isinstance(self.source, str | os.PathLike) else ""

    @property
    def name(self) -> str:
        """The name to use in messages: the path, or a placeholder if there is none."""
        if isinstance(self.source, str | os.PathLike):
            return self.path or "a recorded image"
        return f"<{type(self.source).__name__} {self.identity.digest}>"

    @property
    def identity(self) -> ImageIdentity:
        """The recorded identity, or else the one computed from the source."""
        return self.recorded or self._inspect()[0]

    @property
    def problem(self) -> str:
        """The reason that the source is unusable, which is empty if it is usable."""
        return self._inspect()[1]

    @property
    def has_pixels(self) -> bool:
        """Whether the source can be decoded, and still matches the recorded identity."""
        actual, problem = self._inspect()
        expected = self.identity
        return not problem and (
            actual.digest == expected.digest or actual.pixels == expected.pixels
        )

    def _inspect(self) -> tuple[ImageIdentity, str]:
        # Before Python 3.12, cached_property would let only one thread decode at a time.
        if self._inspection is None:
            self._inspection = inspect_source(self.source)
        return self._inspection


@dataclass
class ImageTable:
    """All images of a data set.

    Attributes:
        rows: One record for each image.
        classes: The class names, which all splits share so that their class indices agree.
        root: The directory that the images were read from.
        layout: A description of the data layout, for messages.
        unsupported_files: The files beside the images that have no supported format.
    """

    rows: list[ImageRecord]
    classes: tuple[str, ...]
    root: Path = Path()
    layout: str = ""
    unsupported_files: list[str] = field(default_factory=list)

    @property
    def splits(self) -> dict[str, list[ImageRecord]]:
        """The labelled records of each non-empty split."""
        labelled = [row for row in self.rows if row.label is not None]
        splits = {split: [row for row in labelled if row.split == split] for split in SPLITS}
        return {split: rows for split, rows in splits.items() if rows}

    @property
    def unlabelled(self) -> list[ImageRecord]:
        """The records that have no label."""
        return [row for row in self.rows if row.label is None]


def map_in_threads(
    function: Callable[[_Item], _Result], items: Sequence[_Item], description: str
) -> list[_Result]:
    """Apply ``function`` in a thread pool, with a progress bar after two seconds."""
    results = []
    progress = tqdm(total=len(items), desc=description, unit="image", delay=2, leave=False)
    with ThreadPoolExecutor(_THREAD_COUNT) as pool, progress:
        for start in range(0, len(items), _CHUNK_SIZE):
            for result in pool.map(function, items[start : start + _CHUNK_SIZE]):
                progress.update()
                results.append(result)
    return results


def inspect_images(records: Iterable[ImageRecord]) -> list[ImageIdentity]:
    """Return each record's identity, decoding in threads the images whose identity is unknown."""
    records = list(records)
    unique = dict.fromkeys(records)
    pending = [record for record in unique if not record.recorded and not record._inspection]
    map_in_threads(ImageRecord._inspect, pending, "Checking images")
    return [record.identity for record in records]


def require_decodable_images(records: Sequence[ImageRecord]) -> None:
    """Raise one ``UserError`` that lists every image that cannot be decoded, if there is any."""
    inspect_images(records)
    problems = {record.name: record.problem for record in records if record.problem}
    if len(problems) > 1 and all(record.problem == "missing" for record in records):
        raise UserError(
            f"all {len(problems)} listed images are missing, such as {records[0].name}: "
            "put the images there, or correct the listed paths"
        )
    if problems:
        listing = "".join(f"\n  {name}: {problem}" for name, problem in problems.items())
        raise UserError(f"{len(problems)} image(s) cannot be used; repair or remove:{listing}")
