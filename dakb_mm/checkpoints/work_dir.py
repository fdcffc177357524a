"""Manages a work dir: which files belong to a run, and which checkpoint is active.

A finished model stays active while the next run trains in the staging directory,
``unfinished_run/``. When that run finishes, the earlier one moves to ``previous_<time>/``. Every
step can be interrupted and repeated, and none deletes or overwrites a file.
"""

import json
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from ..utils.errors import UserError
from ..utils.files import PARTIAL_SUFFIX, write_atomically, write_text_atomically

RUN_CONFIG_FILE = "config.py"
SPLIT_FILE = "split.json"
LABEL_ERRORS_FILE = "label_suspects.csv"
CLASS_ACCURACY_FILE = "class_accuracy.csv"
STAGING_DIRECTORY = "unfinished_run"
# Holds the run's id, its checkpoint file name template and, once it is finished, its model.
_MANIFEST_FILE = ".dakb_run.json"
_TEXT_FILES = (RUN_CONFIG_FILE, SPLIT_FILE, LABEL_ERRORS_FILE, CLASS_ACCURACY_FILE)
_DEFAULT_TEMPLATES = ("epoch_{}.pth", "iter_{}.pth")


def list_checkpoints(directory: Path, template: str) -> list[Path]:
    """Return the files in ``directory`` that match a template like ``epoch_{}.pth``, by step."""
    prefix, suffix = map(re.escape, re.split(r"\{.*?\}", template))
    steps = {}
    for path in directory.glob("*"):
        match = re.fullmatch(rf"{prefix}(\d+){suffix}", path.name)
        if match:
            steps[path] = int(match[1])
    return sorted(steps, key=steps.__getitem__)


def _generate_unique_timestamp() -> str:
    return f"{time.strftime('%Y%m%d_%H%M%S')}_{uuid.uuid4().hex[:4]}"


class WorkDir:
    """Manages a directory that holds one run.

    Args:
        directory: The directory, which need not exist.
        template: The checkpoint file name template of a new run.
    """

    def __init__(self, directory: str | Path, template: str = _DEFAULT_TEMPLATES[0]) -> None:
        self.directory = Path(directory)
        self._template = template

    @property
    def staging(self) -> "WorkDir":
        """The subdirectory in which a run trains while this one holds a finished model."""
        return WorkDir(self.directory / STAGING_DIRECTORY, self._template)

    @property
    def has_manifest(self) -> bool:
        """Whether a run of format 2 or later has started here."""
        return bool(self._read_manifest())

    @property
    def has_run(self) -> bool:
        """Whether a run of any format has started here."""
        # A run that stopped before its first checkpoint still left its log directory.
        has_log = any(self.directory.glob(f"[0-9]*_[0-9]*/vis_data/{RUN_CONFIG_FILE}"))
        return self.has_manifest or bool(self.list_checkpoints()) or has_log

    @property
    def finished_model(self) -> Path | None:
        """The file of the run's final model, if the run is finished."""
        name = self._read_manifest().get("model")
        return self.directory / name if name and (self.directory / name).is_file() else None

    def _read_manifest(self) -> dict[str, Any]:
        path = self.directory / _MANIFEST_FILE
        return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}

    def _update_manifest(self, **changes: Any) -> None:
        defaults = {
            "run": _generate_unique_timestamp(),
            "checkpoints": self._template,
            "model": None,
        }
        manifest = defaults | self._read_manifest() | changes
        write_text_atomically(self.directory / _MANIFEST_FILE, json.dumps(manifest))

    def _list_model_files(self) -> list[str]:
        return self._read_manifest().get("files", [])

    def list_checkpoints(self) -> list[Path]:
        """Return the run's numbered checkpoints, oldest first."""
        recorded = self._read_manifest().get("checkpoints")
        for template in [recorded] if recorded else [self._template, *_DEFAULT_TEMPLATES]:
            paths = list_checkpoints(self.directory, template)
            if paths:
                return paths
        return []

    def find_active_checkpoint(self) -> Path:
        """Return the newest finished model, or else the newest checkpoint."""
        finished_model = self.staging.finished_model or self.finished_model
        if finished_model:
            return finished_model
        checkpoints = self.list_checkpoints() or self.staging.list_checkpoints()
        if not checkpoints:
            raise UserError(f"{self.directory} holds no model: give a checkpoint or a work dir")
        return checkpoints[-1]

    def find_resume_checkpoint(self) -> Path | None:
        """Return the newest checkpoint of the newest run, or None if there is none."""
        run = self.staging if self.staging.has_manifest else self
        return next(reversed(run.list_checkpoints()), run.finished_model)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other runs. The operating system releases the lock when its process dies."""
        self.directory.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.directory / ".dakb_lock", timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise UserError(
                f"another run is training in {self.directory}: wait for it, or choose another "
                "`work_dir`"
            ) from error
        try:
            yield
        finally:
            lock.release()

    def require_no_foreign_files(self, model_files: Iterable[str] = ()) -> None:
        """Raise ``UserError`` if a run, with these ``model_files``, would replace a user's file."""
        names = [name for name in model_files if name not in self._list_model_files()]
        if not self.has_run:
            names = [*_TEXT_FILES, *names]
        paths = [self.directory / name for name in names]
        if not self.staging.has_manifest:
            paths += self.staging.directory.glob("[!.]*")
        for path in paths:
            if path.exists():
                raise UserError(
                    f"{self.directory} contains {path.relative_to(self.directory)}, which this "
                    "package did not write: choose another `work_dir`"
                )

    def start_run(self, resumed: Path | None) -> tuple["WorkDir", Path | None]:
        """Prepare the directory that a run writes to.

        Args:
            resumed: The checkpoint file that the run resumes from, if any.

        Returns:
            That directory, and the archive that an earlier unfinished run was moved to, if any.
        """
        run = self.staging if self.finished_model else self
        checkpoints = run.list_checkpoints()
        is_continuation = bool(resumed and checkpoints and resumed.samefile(checkpoints[-1]))
        archive = None
        if not is_continuation and (checkpoints or any(run.directory.glob("best_*.pth"))):
            is_resumed_moved = resumed is not None and resumed.parent.samefile(run.directory)
            archive = run._archive_run(self.directory)
            if resumed and is_resumed_moved:
                resumed = archive / resumed.name
        run._update_manifest(model=None)
        for path in run.directory.glob(f".*{PARTIAL_SUFFIX}"):  # Left by an interrupted save.
            path.unlink(missing_ok=True)
        if resumed and not is_continuation:
            # With a copy of its initial checkpoint, the run can resume before it has saved one.
            for path in (*resumed.parent.glob("best_*.pth"), resumed):
                with write_atomically(run.directory / path.name) as temporary_path:
                    shutil.copyfile(path, temporary_path)
        return run, archive

    def write_text_file(self, name: str, text: str) -> None:
        """Write one of the run's text files, keeping a backup of any different content."""
        path = self.directory / name
        content = text.encode("utf-8", "backslashreplace")
        if path.exists() and path.read_bytes() != content:
            backup_path = path.with_stem(f"{path.stem}_before_{_generate_unique_timestamp()}")
            shutil.copyfile(path, backup_path)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)

    def write_model_files(self, files: dict[str, bytes]) -> None:
        """Write the files of a model directory, given by name, and list them in the manifest."""
        self._update_manifest(files=list(files))
        for name, content in files.items():
            with write_atomically(self.directory / name) as temporary_path:
                temporary_path.write_bytes(content)

    def mark_finished(self, model_path: Path) -> None:
        """Record that the run is finished, with ``model_path`` as its model."""
        self._update_manifest(model=model_path.name)

    def promote_staged_run(self) -> Path | None:
        """Replace this run by the one in the staging directory, if that one is finished.

        Returns:
            The archive that this run was moved to, if it was moved.
        """
        staging = self.staging
        manifest = staging._read_manifest()
        if not manifest.get("model"):
            return None
        archive = None
        if self._read_manifest().get("run") != manifest["run"]:
            archive = self._archive_run(self.directory)
            self._update_manifest(**manifest)
        staging._move_files(self.directory)
        checkpoints = self.list_checkpoints()
        if checkpoints:
            write_text_atomically(
                self.directory / "last_checkpoint", str(checkpoints[-1].absolute())
            )
        (staging.directory / _MANIFEST_FILE).unlink()
        if not any(staging.directory.iterdir()):
            staging.directory.rmdir()
        return archive

    def _archive_run(self, parent: Path) -> Path:
        self._update_manifest()
        archive = parent / f"previous_{self._read_manifest()['run']}"
        archive.mkdir(exist_ok=True)
        self._move_files(archive)
        (self.directory / _MANIFEST_FILE).rename(archive / _MANIFEST_FILE)
        return archive

    def _move_files(self, destination: Path) -> None:
        paths = {*self.list_checkpoints(), *self.directory.glob("best_*.pth")}
        for template in {self._template, *_DEFAULT_TEMPLATES}:
            paths.update(list_checkpoints(self.directory, template))
        for name in (*_TEXT_FILES, *self._list_model_files()):
            paths.update(self.directory.glob(Path(name).name))
            paths.update(self.directory.glob(f"{Path(name).stem}_before_*"))
        # Move the model file last, so that an interrupted move leaves a loadable checkpoint.
        model_path = self.finished_model
        for path in sorted(paths, key=lambda path: path == model_path):
            path.rename(destination / path.name)
