"""Runs batch prediction across ``torchrun``'s processes, and resumes it after an interruption."""

import itertools
import json
import os
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from filelock import FileLock, Timeout
from mmengine import dist

from ...apis.closed_form import get_ood_detector
from ...apis.predictor import Prediction, Predictor
from ...features.batching import get_max_batch_size, split_into_batches
from ...images.identity import compute_short_digest
from ...utils.errors import UserError
from ...utils.upstream import init_cpu_process_group
from ...version import __version__

_JOURNAL_FILE_NAME = "answers"


class PredictionJob:
    """Predicts images in batches whose boundaries do not depend on the number of processes.

    Args:
        predictor: The model.
        paths: The image files. Only rank 0 needs them.
        **stream_kwargs: Passed to ``Predictor.stream``.
    """

    def __init__(self, predictor: Predictor, paths: list[str], **stream_kwargs: Any) -> None:
        self._predictor = predictor
        self._stream_kwargs = stream_kwargs
        self._batches = list(
            split_into_batches(paths, predictor.batch_size or get_max_batch_size(predictor.network))
        )

    def iter_predictions(
        self, journal: IO[bytes] | None = None
    ) -> Iterator[tuple[str, Prediction]]:
        """Yield each path with its prediction, in order. Ranks other than 0 yield nothing.

        Args:
            journal: A file from ``open_journal``. Its finished batches are not predicted again.
        """
        lines = self._resume_from(journal) if journal else self._predict_on_ranks(self._batches)
        for paths, line in zip(self._batches, lines, strict=True):
            for path, (top, error, is_ood, decision) in zip(paths, json.loads(line), strict=True):
                yield path, Prediction(top, error, is_ood, decision=decision)

    def _resume_from(self, journal: IO[bytes]) -> Iterator[bytes]:
        """Replay the journal's valid lines, then predict the remaining batches and append them.

        A line holds a digest of the request and of one batch's files, then their predictions.
        """
        context = f"{self._describe_request()} {self._predictor.device.type} {Path.cwd()}"
        keys = [
            compute_short_digest(f"{context} {list(map(_get_file_signature, batch))}".encode())
            for batch in self._batches
        ]
        finished_count = 0
        valid_length = 0
        journal.seek(0)
        for key, line in zip(keys, journal, strict=False):
            # A killed process can truncate a line, and a power failure can leave null bytes in it.
            if not (line.startswith(key.encode()) and line.endswith(b"\n")) or b"\0" in line:
                break
            finished_count += 1
            valid_length += len(line)
            yield line[len(key) :]
        journal.seek(valid_length)
        journal.truncate()
        new_lines = self._predict_on_ranks(self._batches[finished_count:])
        for key, line in zip(keys[finished_count:], new_lines, strict=True):
            journal.write(key.encode() + line)
            journal.flush()
            yield line

    def _predict_on_ranks(self, pending: list[list[str]]) -> Iterator[bytes]:
        """Distribute rank 0's batches round-robin, and yield their lines on rank 0 in order."""
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            yield from self._predict_batches(pending)
            return
        init_cpu_process_group()  # Only text is exchanged, so gloo suits any device.
        if len(set(dist.all_gather_object(self._describe_request()))) > 1:
            raise UserError("the processes have different models or options: give all the same")
        pending = _broadcast(pending)
        local_lines = self._predict_batches(pending[dist.get_rank() :: dist.get_world_size()])
        batches_per_gather = 1
        while batches_per_gather:
            start_time = time.monotonic()
            chunk = list(itertools.islice(local_lines, batches_per_gather))
            chunks = dist.gather_object(chunk) or ()
            lines = [line for group in itertools.zip_longest(*chunks) for line in group if line]
            # Gather about once per second, since gathering after every batch slows a fast model.
            if time.monotonic() - start_time < 1:
                batches_per_gather += 1
            batches_per_gather = _broadcast(batches_per_gather if lines else 0)
            yield from lines
        # The process group ends at exit. Destroying it here can deadlock in torch 2.6.

    def _predict_batches(self, path_batches: list[list[str]]) -> Iterator[bytes]:
        """Yield one line of JSON for each batch."""
        paths = itertools.chain.from_iterable(path_batches)
        predictions = self._predictor.stream(paths, **self._stream_kwargs)
        for batch in path_batches:
            rows = [
                [prediction.top, prediction.error, prediction.unfamiliar, prediction.decision]
                for prediction in itertools.islice(predictions, len(batch))
            ]
            yield f"{json.dumps(rows)}\n".encode()

    def _describe_request(self) -> str:
        """Return a string that covers every model property and option that affects a prediction."""
        predictor = self._predictor
        checksum = 0
        for tensor in predictor.network.state_dict().values():
            checksum = zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy().data, checksum)
        metadata = predictor.record.metadata
        configs = (metadata.model_config, metadata.preprocessing_config, predictor.classes)
        evaluation = predictor.record.evaluation
        detector = get_ood_detector(evaluation)
        calibration = (evaluation.temperature, detector and detector.threshold)
        return repr(
            (__version__, checksum, configs, calibration, predictor.precision, self._stream_kwargs)
        )


@contextmanager
def open_journal(output_path: Path) -> Iterator[IO[bytes]]:
    """Open and lock the hidden file that stores the finished batches of ``output_path``.

    The journal is deleted if the block exits without an exception.

    Raises:
        UserError: If another process holds the lock.
    """
    directory = output_path.with_name(f".{output_path.name}.dakb-progress")
    directory.mkdir(exist_ok=True)
    lock = FileLock(directory / "lock", timeout=0)
    try:
        with lock, (directory / _JOURNAL_FILE_NAME).open("a+b") as journal:
            yield journal
    except Timeout as error:
        raise UserError(
            f"another command is writing {output_path}: choose another --out"
        ) from error
    shutil.rmtree(directory)


def _broadcast(value: Any) -> Any:
    """Return rank 0's ``value`` on every rank."""
    values = [value]
    dist.broadcast_object_list(values)
    return values[0]


def _get_file_signature(path: str) -> tuple:
    try:
        # Path.expanduser raises an error for a file name such as "~x.jpg".
        status = os.stat(os.path.expanduser(path))  # noqa: PTH111, PTH116
    except OSError:
        return (path,)
    return path, status.st_size, status.st_mtime_ns, status.st_mode
