"""Output files: atomic writes, overwrite protection, and escaping for CSV and Markdown."""

import csv
import hashlib
import io
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import UserError

PARTIAL_SUFFIX = ".dakb-partial"
# One JSON line for each file that a command wrote into this directory.
MANIFEST_NAME = ".dakb_outputs"


@contextmanager
def write_atomically(target: str | Path, suffixes: tuple[str, ...] = ()) -> Iterator[Path]:
    """Yield a temporary path, which replaces ``target`` only if the block raises no exception.

    Args:
        target: The file to write. Missing parent directories are created.
        suffixes: The allowed suffixes of ``target``. If empty, any suffix is allowed.
    """
    target = Path(target).expanduser()
    if suffixes and target.suffix.lower() not in suffixes:
        raise UserError(f"cannot write {target}: give a name that ends in {' or '.join(suffixes)}")
    if target.is_dir():
        raise UserError(f"{target} is a directory: give a file name")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex[:12]}{PARTIAL_SUFFIX}")
    try:
        partial.touch()  # Fail before the work if the directory is not writable.
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename not in (None, str(partial), partial):
            raise
        raise OSError(f"cannot write {target} ({error.strerror or error})") from error
    finally:
        partial.unlink(missing_ok=True)


def escape_formula(value: str) -> str:
    """Prefix a quote to a value that a spreadsheet would otherwise evaluate as a formula."""
    return f"'{value}" if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def escape_markdown(text: str) -> str:
    """Collapse whitespace, and escape the characters that Markdown would interpret."""
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.split()))


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Format rows as CSV with a byte order mark, without which Excel misreads non-ASCII text."""
    text = io.StringIO()
    escaped = (
        [escape_formula(value) if isinstance(value, str) else value for value in row]
        for row in rows
    )
    csv.writer(text).writerows(escaped)
    return f"\ufeff{text.getvalue()}"


def write_text_atomically(target: Path, text: str) -> None:
    """Write ``text`` to ``target`` atomically, in UTF-8."""
    with write_atomically(target) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


class OutputManifest:
    """Records the files that a command writes, so that it overwrites only its unmodified outputs.

    Args:
        command: The command's name.
        force: Allow overwriting any file.
    """

    def __init__(self, command: str, force: bool = False) -> None:
        self._command = command
        self._force = force

    def require_replaceable(self, *targets: str | Path) -> None:
        """Raise ``UserError`` if a target exists and is not this command's unmodified output."""
        paths = [Path(target).expanduser() for target in targets]
        directories = {path.parent for path in paths}
        manifests = {directory: _read_manifest(directory) for directory in directories}
        for path in paths:
            if self._force or not path.is_file():
                continue
            if manifests[path.parent].get(path.name) != self._build_entry(path):
                raise UserError(
                    f"{path} exists, and is not as `dakb {self._command}` left it: "
                    "choose another --out, or add --force to replace it"
                )

    @contextmanager
    def write_file(self, target: str | Path, suffixes: tuple[str, ...] = ()) -> Iterator[Path]:
        """Write like ``write_atomically``, and record the file.

        Call ``require_replaceable`` first, before any expensive work.
        """
        with write_atomically(target, suffixes) as partial:
            yield partial
        self.record(target)

    def record(self, target: str | Path) -> None:
        """Append the name and digest of ``target`` to its directory's manifest."""
        path = Path(target).expanduser()
        with (path.parent / MANIFEST_NAME).open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps(self._build_entry(path))}")

    def _build_entry(self, path: Path) -> dict[str, str]:
        return {"name": path.name, "command": self._command, "digest": compute_file_digest(path)}


def list_unmodified_outputs(directory: Path) -> set[str]:
    """Return the names of the files in ``directory`` that are unmodified outputs of a command."""
    return {
        name
        for name, entry in _read_manifest(directory).items()
        if (directory / name).is_file()
        and entry.get("digest") == compute_file_digest(directory / name)
    }


def _read_manifest(directory: Path) -> dict[str, dict[str, str]]:
    path = directory / MANIFEST_NAME
    lines = path.read_text(encoding="utf-8").splitlines() if path.is_file() else []
    # A killed process can leave a truncated line.
    entries = (json.loads(line) for line in lines if line.endswith('"}'))
    return {entry["name"]: entry for entry in entries}


def compute_file_digest(path: Path) -> str:
    """Return the first 16 hexadecimal digits of the file's SHA-256."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()[:16]
