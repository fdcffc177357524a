"""Holds the samples of ``dakb label``, and records their annotations."""

import os
import random
import threading
import uuid
from collections import Counter
from pathlib import Path

from ...datasets.custom.annotation_store import AnnotationRecord, AnnotationStore
from ...datasets.custom.own_images import read_source_table
from ...datasets.names import get_class_name_key, normalize_class_name
from ...images import ImageRecord
from ...images.identity import compute_short_digest
from ...utils.errors import UserError

_MAX_CLASS_NAME_LENGTH = 200

_RecordsByKey = dict[str, AnnotationRecord | None]


class LabelSession:
    """Tracks the labels of a dataset. It is thread-safe, and writes each change to disk at once.

    Args:
        root: The dataset, which may be partly or entirely unlabelled.
        label_column: The column that holds the dataset's original labels.

    Attributes:
        samples: The training and unlabelled samples in random order, with their original labels.
            A key is a hash of the path, so the keys on an open page stay valid after a restart.
        loaded_samples: The samples that have been read. They can be labelled even if they move.
        store: The annotation store, ``dakb_labels.csv``.
    """

    def __init__(self, root: Path, label_column: str | None = None) -> None:
        self.table = read_source_table(root, label_column, allow_unlabelled=True)
        rows = [row for row in self.table.rows if row.split == "train"]
        if not rows:
            raise UserError(f"no images to label in {root}: give a directory of images")
        random.Random(0).shuffle(rows)
        self.samples = {
            compute_short_digest(os.fsencode(Path(row.path).absolute())): row for row in rows
        }
        self.loaded_samples: dict[str, ImageRecord] = {}
        self.store = AnnotationStore(root)
        if not os.access(self.store.directory, os.W_OK):
            raise UserError(f"cannot write {self.store.path}: label a copy of the directory")
        stored = self.store.find(self.table.rows)
        self._records: _RecordsByKey = {key: stored.get(row) for key, row in self.samples.items()}
        self._class_records = [record for record in self.store.read() if not record.path]
        self._history: dict[str, tuple[_RecordsByKey, _RecordsByKey]] = {}
        self._lock = threading.Lock()

    def get_sample(self, key: str) -> ImageRecord:
        """Return the sample ``key`` with its current label."""
        if key not in self.samples:
            raise UserError("that photo is not in this folder: load the page again")
        record = self._records[key]
        return record.apply_to(self.samples[key]) if record else self.samples[key]

    def get_labelled_samples(self) -> dict[str, ImageRecord]:
        """Return the samples that currently have a label, by key."""
        samples = {key: self.get_sample(key) for key in self.samples}
        return {key: sample for key, sample in samples.items() if sample.label}

    def count_classes(self) -> dict[str, int]:
        """Return each class's number of samples, which is 0 if it has only been declared."""
        counts = Counter(str(sample.label) for sample in self.get_labelled_samples().values())
        names = {*counts, *(record.label for record in self._class_records)}
        return {name: counts[name] for name in sorted(names, key=str.casefold)}

    def set_class_names(self, names: list[str]) -> None:
        """Replace the declared classes with ``names``. A class that has samples always remains."""
        with self._lock:
            records = [
                AnnotationRecord("", name) for name in dict.fromkeys(self._normalize_names(names))
            ]
            self.store.update_records(self._class_records, records)
            self._class_records = records

    def add_annotations(self, annotations: list[tuple[str, str, bool]], is_confirmed: bool) -> str:
        """Label samples.

        Args:
            annotations: Each sample's key, its label, and whether it was randomly sampled.
            is_confirmed: Whether the labels were reviewed, and so are no label-error candidates.

        Returns:
            A token for ``undo_annotations``.
        """
        with self._lock:
            new_records: _RecordsByKey = {}
            labels = self._normalize_names([label for _, label, _ in annotations])
            for (key, _, is_random), label in zip(annotations, labels, strict=True):
                sample = self.get_sample(key)
                if sample.label:
                    is_random = sample.is_randomly_sampled
                loaded = self.loaded_samples.get(key, sample)
                new_records[key] = self.store.create_record(loaded, label, is_confirmed, is_random)
            old_records = {key: self._records[key] for key in new_records}
            self._write_records(new_records)
            token = uuid.uuid4().hex
            self._history[token] = (old_records, new_records)
            return token

    def undo_annotations(self, token: str) -> None:
        """Revert one ``add_annotations``, except for samples that were relabelled since."""
        with self._lock:
            if token not in self._history:
                raise UserError("that cannot be undone after a restart: label the photo again")
            old_records, new_records = self._history[token]
            keys = [key for key in new_records if self._records[key] is new_records[key]]
            self._write_records({key: old_records[key] for key in keys})

    def _write_records(self, records: _RecordsByKey) -> None:
        replaced = [self._records[key] for key in records]
        self.store.update_records(filter(None, replaced), filter(None, records.values()))
        self._records.update(records)

    def _normalize_names(self, names: list[str]) -> list[str]:
        """Reuse the spelling of existing classes, since training rejects 'Gull' beside 'gull'."""
        known = {
            get_class_name_key(name): name for name in (*self.count_classes(), *self.table.classes)
        }
        names = list(map(normalize_class_name, names))
        for name in names:
            is_valid = 0 < len(name) <= _MAX_CLASS_NAME_LENGTH and name.isprintable()
            if not is_valid and get_class_name_key(name) not in known:
                raise UserError(
                    f"a class name needs 1 to {_MAX_CLASS_NAME_LENGTH} printable characters"
                )
        return [known.setdefault(get_class_name_key(name), name) for name in names]
