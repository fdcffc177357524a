"""Time `dakb predict --out` on tiny images: a tenth of them, all, and all in two processes.

Each process has one thread and one core, so it needs Linux and two idle cores.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tiny_model import train_tiny_model, write_images

TORCHRUN = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
# A child inherits its parent's peak memory, so a small intermediate process starts the command.
MEASURE_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"{usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss / 1024:.0f}")
"""


def measure_prediction(model: Path, inputs: list[Path], out: Path, process_count: int) -> str:
    """Run ``dakb predict``, and return its process count, times and memory as table cells."""
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[-process_count:]))
    command = ["taskset", "-c", cores, sys.executable]
    if process_count > 1:
        command += TORCHRUN
    command += map(str, ["-m", "dakb_cli", "predict", model, *inputs, "--device=cpu", "--out", out])
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    start = time.perf_counter()
    usage = subprocess.check_output(
        [sys.executable, "-c", MEASURE_SCRIPT, *command], env=os.environ | environment, text=True
    )
    return f"{process_count} | {time.perf_counter() - start:.1f} | {usage.strip()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--photos", dest="image_count", type=int, default=100_000, help="a multiple of 100"
    )
    count = parser.parse_args().image_count
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        model = train_tiny_model(directory)
        write_images(directory / "unlabelled", count, count // 100)
        subdirectories = sorted((directory / "unlabelled").iterdir())
        print("| Images | Processes | Seconds | CPU seconds | Largest process, MB |")
        print("|---|---|---|---|---|")
        for stem, percent, process_count in (("few", 10, 1), ("one", 100, 1), ("two", 100, 2)):
            cells = measure_prediction(
                model, subdirectories[:percent], directory / f"{stem}.csv", process_count
            )
            print(f"| {count * percent // 100:,} | {cells} |", flush=True)
        if (directory / "one.csv").read_bytes() != (directory / "two.csv").read_bytes():
            sys.exit("The tables of one process and of two differ.")
        print("The tables of one process and of two are equal.")


if __name__ == "__main__":
    main()
