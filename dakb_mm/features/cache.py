"""The feature cache on disk."""

import hashlib
import json
import math
import os
import re
import shutil
import uuid
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..utils.errors import UserError

Row = tuple[Tensor, ...]
CACHE_DIRECTORY_NAME = "descriptor_cache"
_FILE_NAME = re.compile(r"([0-9a-f]{32})-[0-9a-f]{12}\.rows")
_KEY_BYTES = 32
# Space for checkpoints, which usually share the disk.
_RESERVE_BYTES = 2 * 10**9


class InsufficientSpaceError(UserError):
    """The disk cannot hold a table."""


class FeatureTable:
    """Stores rows of float32 tensors under text keys, on disk, and reads them on demand.

    Each writer appends to its own shard file: a JSON line of shapes, and then rows of one length,
    each with its key and a checksum. Processes therefore need no lock, and a truncated or damaged
    row counts as missing.

    Args:
        directory: The cache directory, which may hold other tables and unrelated files.
        name: A fingerprint of everything that the rows depend on, apart from their keys.
    """

    def __init__(self, directory: Path, name: str) -> None:
        self.directory = directory
        self.name = name
        self._shards: dict[Path, _Shard] = {}
        self._locations: dict[str, tuple[_Shard, int]] = {}
        self._append_path: Path | None = None
        self.refresh()

    def refresh(self) -> None:
        """Index the rows that any process has written since the last call."""
        for path in sorted(self.directory.glob(f"{self.name}-*.rows")):
            if path not in self._shards or not self._shards[path].shapes:
                self._shards[path] = _Shard(path)
            shard = self._shards[path]
            for index, key in shard.scan_new_rows():
                self._locations[key] = (shard, index)

    def __contains__(self, key: str) -> bool:
        return key in self._locations

    def drop_damaged_rows(self, keys: Iterable[str]) -> None:
        """Verify these rows again, since their shards may have been damaged or deleted."""
        for key in set(keys) & self._locations.keys():
            shard, index = self._locations[key]
            if shard.read_key(index) != key:
                del self._locations[key]
                self._append_path = None

    def append(self, keys: Sequence[str], rows: Iterable[Row]) -> None:
        """Write one row for each key, lazily, after checking that all of them fit on the disk."""
        if not keys:
            return
        self.directory.mkdir(parents=True, exist_ok=True)
        # A shard is reused only after a successful call, which leaves no partial row.
        path = self._append_path
        self._append_path = None
        if path is None or not path.is_file():
            path = self.directory / f"{self.name}-{uuid.uuid4().hex[:12]}.rows"
        try:
            with path.open("ab") as file:
                for index, (key, row) in enumerate(zip(keys, rows, strict=True)):
                    header = f"{json.dumps([tensor.shape for tensor in row])}\n".encode()
                    if index == 0:
                        row_bytes = 4 * sum(tensor.numel() for tensor in row)
                        self._require_disk_space(len(keys) * row_bytes)
                    arrays = [tensor.float().numpy().astype("<f4") for tensor in row]
                    values = b"".join(array.tobytes() for array in arrays)
                    content = values + key.encode().ljust(_KEY_BYTES)
                    if file.tell() == 0:
                        file.write(header)
                    file.write(content + _compute_checksum(header, content))
                    file.flush()
        except OSError as error:
            if error.filename or not error.strerror:
                raise
            raise OSError(f"cannot write {path} ({error.strerror})") from error
        self._append_path = path

    def _require_disk_space(self, required_bytes: int) -> None:
        free_bytes = shutil.disk_usage(self.directory).free
        if free_bytes < required_bytes + min(required_bytes, _RESERVE_BYTES):
            raise InsufficientSpaceError(
                f"the features need {required_bytes / 1e9:.2f} GB, plus space for checkpoints, and "
                f"{self.directory} has {free_bytes / 1e9:.2f} GB free: free some space, or set "
                "train_cfg.cache_dir=OTHER_DISK or train_cfg.cache=False"
            )

    def read(self, keys: Sequence[str]) -> Row:
        """Return each tensor of these rows, stacked along a new first dimension."""
        requests = defaultdict(list)
        for output_index, key in enumerate(keys):
            shard, index = self._locations[key]
            requests[shard].append((output_index, index))
        shapes = next(iter(requests)).shapes
        sizes = [math.prod(shape) for shape in shapes]
        values = np.empty((len(keys), sum(sizes)), "<f4")
        for shard, indices in requests.items():
            shard.read_into(values, indices)
        columns = torch.from_numpy(values).split(sizes, dim=1)
        return tuple(
            column.unflatten(1, shape) for column, shape in zip(columns, shapes, strict=True)
        )


def _compute_checksum(header: bytes, content: bytes | memoryview) -> bytes:
    return zlib.crc32(content, zlib.crc32(header)).to_bytes(4, "little")


class _Shard:
    def __init__(self, path: Path) -> None:
        self.shapes: list[list[int]] = []
        self._path = path
        self._scanned_count = 0
        self._header = b""
        self._value_count = 0
        with suppress(OSError, ValueError, TypeError), path.open("rb") as file:
            self._header = file.readline(4096)
            shapes = json.loads(self._header) if self._header.endswith(b"\n") else []
            self._value_count = max(int(sum(map(math.prod, shapes))), 0)
            self.shapes = shapes
        self._row_bytes = 4 * self._value_count + _KEY_BYTES + 4

    def scan_new_rows(self) -> list[tuple[int, str]]:
        """Return the index and key of each intact row that was added since the last call."""
        size = self._path.stat().st_size - len(self._header) if self._value_count else 0
        indices = range(self._scanned_count, size // self._row_bytes)
        self._scanned_count += len(indices)
        rows = ((index, self.read_key(index)) for index in indices)
        return [(index, key) for index, key in rows if key]

    def read_key(self, index: int) -> str | None:
        """Return a row's key, or None if the row is missing or damaged."""
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(len(self._header) + index * self._row_bytes)
            stored = memoryview(file.read(self._row_bytes))
            if stored[-4:] == _compute_checksum(self._header, stored[:-4]):
                return bytes(stored[-4 - _KEY_BYTES : -4]).decode().rstrip()
        return None

    def read_into(self, values: np.ndarray, indices: list[tuple[int, int]]) -> None:
        """Copy rows into ``values``, given pairs of an output index and a row index."""
        with self._path.open("rb", buffering=0) as file:
            for output_index, index in indices:
                file.seek(len(self._header) + index * self._row_bytes)
                file.readinto(values[output_index])


def remove_tables(directory: Path, keep: Iterable[str] = ()) -> None:
    """Delete every table except those named in ``keep``, and the directory if it is then empty."""
    kept = set(keep)
    for path in directory.glob("*.rows"):
        match = _FILE_NAME.fullmatch(path.name)
        if match and match[1] not in kept:
            path.unlink(missing_ok=True)
    with suppress(OSError):
        directory.rmdir()


def get_cache_directory(work_dir: Path, cache_dir: str | None) -> Path:
    """Return a run's cache directory: below ``cache_dir`` if given, or else in its work dir."""
    if cache_dir is None:
        return work_dir / CACHE_DIRECTORY_NAME
    # Runs may share cache_dir, and each deletes only its own tables.
    run_id = hashlib.sha256(os.fsencode(work_dir.absolute())).hexdigest()[:12]
    return Path(cache_dir).expanduser() / f"{CACHE_DIRECTORY_NAME}_{run_id}"
