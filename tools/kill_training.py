"""Kill training at random moments, and fail its writes, then check that nothing was lost.

Each round resumes one tiny run until it finishes, and compares it with an uninterrupted run.
It needs fork, so it does not run on Windows.
"""

import argparse
import os
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
from PIL import Image

import dakb_cli
from dakb_mm.checkpoints import WorkDir, read_checkpoint
from dakb_mm.utils.errors import UserError

STAGE_1_EPOCHS = 10
EPOCHS = 20
PROGRESS_BAR_TITLES = ("Training the classifier", "Fine-tuning", "Reading the", "Preparing the")
OPTIONS = {
    "model.backbone.model_name": "test_resnet",
    "model.backbone.pretrained": False,
    "model.head.reduced_channels": 16,
    "train_cfg.stage1_epochs": STAGE_1_EPOCHS,
    "train_cfg.max_epochs": EPOCHS,
    "train_dataloader.batch_size": 4,
    "default_hooks.checkpoint.interval": 1,
}


def write_images(root: Path) -> None:
    """Write eight tinted noise images for each of three classes."""
    rng = np.random.default_rng(0)
    for tint in range(3):
        (root / f"class {tint}").mkdir(parents=True)
        for index in range(8):
            pixels = rng.integers(0, 100, (40, 40, 3), dtype=np.uint8)
            pixels[..., tint] += 150
            Image.fromarray(pixels).save(root / f"class {tint}" / f"{index}.png")


def train_and_exit(
    data_root: Path, work_dir: Path, stderr_fd: int, max_file_size: int | None
) -> NoReturn:
    """Run ``dakb train --resume`` in a forked process, and exit with its status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(stderr_fd, 2)
    if max_file_size is not None:  # A write past this size fails, as on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
    argv = ["train", "dakb_convnext_own", "--resume", "--image-size", "32", "--device", "cpu"]
    argv += ["--data-root", str(data_root), "--work-dir", str(work_dir), "--cfg-options"]
    argv += [f"{key}={value}" for key, value in OPTIONS.items()]
    status = 2
    try:
        status = dakb_cli.main(argv)
    except BaseException:
        traceback.print_exc()
    sys.stderr.flush()
    os._exit(status)


def run_training(
    data_root: Path, work_dir: Path, timeout: float = 600, max_file_size: int | None = None
) -> tuple[int, str]:
    """Train in a child process, and kill it after ``timeout`` seconds.

    Returns:
        The exit status, which is negative after a kill, and the text of standard error.
    """
    read_fd, write_fd = os.pipe()
    pid = os.fork()
    if pid == 0:
        train_and_exit(data_root, work_dir, write_fd, max_file_size)
    os.close(write_fd)
    deadline = time.monotonic() + timeout
    while True:
        exited_pid, wait_status = os.waitpid(pid, os.WNOHANG)
        if exited_pid:
            break
        if time.monotonic() > deadline:
            os.kill(pid, signal.SIGKILL)
        time.sleep(0.002)
    with os.fdopen(read_fd) as stderr:
        return os.waitstatus_to_exitcode(wait_status), stderr.read()


def count_saved_epochs(work_dir: Path) -> int:
    """Return the epoch from which the run would resume."""
    path = WorkDir(work_dir).find_resume_checkpoint()
    return read_checkpoint(path).require_record().state.completed_steps if path else 0


def is_one_line_error(stderr: str) -> bool:
    """Return whether ``stderr`` holds one ``error:`` line, apart from progress bars."""
    lines = [
        line for line in stderr.splitlines() if line and not line.startswith(PROGRESS_BAR_TITLES)
    ]
    return len(lines) == 1 and lines[0].startswith("error: ")


def require(condition: object, message: str) -> None:
    """Raise ``UserError`` unless ``condition`` is true."""
    if not condition:
        raise UserError(message)


def inject_faults(directory: Path, kill_count: int, rng: random.Random) -> Counter[str]:
    """Interrupt and resume runs until there have been ``kill_count`` kills.

    Returns:
        The number of kills, failed writes and finished runs, by name.
    """
    data_root = directory / "images"
    write_images(data_root)
    start = time.monotonic()
    status, stderr = run_training(data_root, directory / "reference")
    require(status == 0, f"the uninterrupted run failed:\n{stderr}")
    duration = time.monotonic() - start
    expected = read_checkpoint(directory / "reference")
    checkpoint_size = Path(expected.path).stat().st_size
    counts = Counter[str]()
    while counts["kills in stage 1"] + counts["kills in stage 2"] < kill_count:
        work_dir = directory / f"run {counts['finished runs']}"
        status = 1
        saved_epochs = 0
        max_timeout = 0.6 * duration
        while status:
            if rng.random() < 0.25:
                max_file_size = round(checkpoint_size ** rng.uniform(0.3, 1))
                status, stderr = run_training(data_root, work_dir, max_file_size=max_file_size)
                if status:
                    require(is_one_line_error(stderr), f"a failed write gave:\n{stderr}")
                    counts["failed writes"] += 1
            else:
                status, stderr = run_training(data_root, work_dir, rng.uniform(0, max_timeout))
                require(status in (0, -signal.SIGKILL), f"resuming failed:\n{stderr}")
            previous_epochs = saved_epochs
            saved_epochs = count_saved_epochs(work_dir)
            require(
                saved_epochs >= previous_epochs,
                f"the run went back from epoch {previous_epochs} to {saved_epochs}",
            )
            if status < 0:
                stage = 1 if saved_epochs < STAGE_1_EPOCHS else 2
                counts[f"kills in stage {stage}"] += 1
                if saved_epochs == previous_epochs:
                    # If the machine slows down, every kill could come before the first save.
                    max_timeout *= 1.1
        actual = read_checkpoint(work_dir)
        torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=0)
        require(actual.require_record().state.is_finished, "the model is not marked as finished")
        counts["finished runs"] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)  # Threads do not survive a fork.
    with tempfile.TemporaryDirectory() as directory:
        try:
            counts = inject_faults(Path(directory), args.kills, random.Random(args.seed))
        except UserError as error:
            sys.exit(f"error: {error}")
    print(*(f"{count} {name}" for name, count in counts.items()), sep=", ")
    print("Every run ended with exactly the weights of an uninterrupted one.")


if __name__ == "__main__":
    main()
