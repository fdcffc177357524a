"""Run the GPU tests, the step benchmark and the main commands on a device, and write one table."""

import argparse
import contextlib
import gc
import importlib.util
import re
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

import dakb_cli
from dakb_mm.datasets.file_tree import list_images
from dakb_mm.utils.devices import choose_device
from dakb_mm.utils.errors import UserError

REPOSITORY = Path(__file__).parent.parent
# The targets for a training step of DAKB, relative to two baselines.
MAX_COST_VS_AVERAGE_POOLING = 1.10
MIN_SPEEDUP_VS_NEWTON_SCHULZ = 2.5
EXPLAINED_IMAGE_COUNT = 4


class Workload(NamedTuple):
    """The flags that set the size of the benchmark, the paper's training run and the default's."""

    benchmark: str
    paper_training: str
    default_training: str


FULL = Workload(
    "--repeats 20 --amp --compile",
    "--fine-tune 3 --cfg-options default_hooks.checkpoint.interval=55 train_cfg.val_interval=55",
    "",
)
_UNTRAINED = "--cfg-options model.backbone.pretrained=False model.head.reduced_channels=8"
REHEARSAL = Workload(
    "--repeats 1 --batch-size 1 --image-size 64",
    f"--fine-tune 1 --image-size 32 {_UNTRAINED} model.backbone.model_name=test_resnet "
    "train_cfg.stage1_epochs=1 train_dataloader.num_workers=0 val_dataloader.num_workers=0",
    f"dakb_dinov2_own --image-size 32 {_UNTRAINED} model.backbone.model_name=test_vit",
)


class Check(NamedTuple):
    """One row of the table.

    Attributes:
        name: The row's title.
        run: Runs the check, and returns its exit status.
        summarize: Converts what ``run`` printed to the row's result.
    """

    name: str
    run: Callable[[], int]
    summarize: Callable[[str], str]


def get_last_line(output: str) -> str:
    """Return the last line that is not blank."""
    return output.strip().rpartition("\n")[2]


def extract_accuracies(output: str) -> str:
    """Return the accuracy lines of ``dakb train`` or ``dakb test``, joined into one."""
    return "; ".join(line for line in output.splitlines() if line.startswith("Accuracy (%)"))


def format_step_ratios(output: str) -> str:
    """Compare DAKB's time in the step benchmark's table with the two targets."""
    times = {name: float(ms) for name, ms in re.findall(r"^\| (.+?) \| ([\d.]+) \|", output, re.M)}
    cost = times["DAKB"] / times["average pooling"]
    speedup = times["Newton-Schulz on X X^T, float32"] / times["DAKB"]
    cost_status = "met" if cost <= MAX_COST_VS_AVERAGE_POOLING else "missed"
    speedup_status = "met" if speedup >= MIN_SPEEDUP_VS_NEWTON_SCHULZ else "missed"
    return (
        f"{times['DAKB']:.1f} ms: {cost:.2f} times average pooling (target at most "
        f"{MAX_COST_VS_AVERAGE_POOLING:.2f}: {cost_status}), "
        f"and {speedup:.2f} times as fast as float32 Newton-Schulz (target at least "
        f"{MIN_SPEEDUP_VS_NEWTON_SCHULZ}: {speedup_status})"
    )


def run_gpu_tests() -> int:
    """Run ``tests/test_gpu.py`` in a subprocess, and return its exit status."""
    command = [sys.executable, "-m", "pytest", "-q", "tests/test_gpu.py"]
    return subprocess.call(command, cwd=REPOSITORY, stdout=sys.stdout, stderr=sys.stdout)


def iter_checks(args: argparse.Namespace, device: torch.device, directory: Path) -> Iterator[Check]:
    """Yield the checks in order. Later ones use the models that earlier ones write."""

    def bind_command(command: str, *arguments: object, flags: str = "") -> Callable[[], int]:
        argv = [command, *map(str, arguments), "--device", str(device), *flags.split()]
        return lambda: dakb_cli.main(argv)

    workload = REHEARSAL if args.rehearse else FULL
    paper_model = directory / "job"
    default_model = directory / "default"
    if device.type == "cuda":
        yield Check("GPU tests", run_gpu_tests, get_last_line)
    step = bind_command("benchmark", "--only", "step", flags=workload.benchmark)
    yield Check("a training step of DAKB on VGG-16", step, format_step_ratios)

    path_flags = ("--data-root", args.cub, "--work-dir", paper_model)
    train = bind_command("train", "dakb_vgg16_cub", *path_flags, flags=workload.paper_training)
    yield Check("train `dakb_vgg16_cub`, both stages", train, extract_accuracies)
    yield Check("test it", bind_command("test", paper_model), extract_accuracies)

    path_flags = ("--data-root", args.image_root, "--work-dir", default_model)
    train = bind_command("train", *path_flags, flags=workload.default_training)
    yield Check("train the default", train, extract_accuracies)
    images = list_images([str(args.image_root)])[:EXPLAINED_IMAGE_COUNT]
    explain = bind_command("explain", default_model, *images, "--out", directory / "explanations")
    yield Check("explain", explain, lambda output: get_last_line(output).partition(":")[0])
    export = bind_command("export", default_model, "--out", directory / "exported")
    yield Check("export to a directory", export, lambda _: "written")
    if importlib.util.find_spec("onnxruntime"):
        export = bind_command(
            "export", default_model, "--out", directory / "model.onnx", "--check-on", *images
        )
        yield Check(
            "export to ONNX", export, lambda output: get_last_line(output).rpartition(". ")[2]
        )


def run_check(check: Check, log_path: Path) -> tuple[bool, str]:
    """Run a check, and return whether it passed and its table row.

    An exception is logged as a failure, so that the later checks still run.
    """
    start = time.perf_counter()
    with (
        log_path.open("w", encoding="utf-8", buffering=1) as file,
        contextlib.redirect_stdout(file),
        contextlib.redirect_stderr(file),
    ):
        try:
            has_passed = check.run() == 0
        except Exception:
            traceback.print_exc()
            has_passed = False
    seconds = time.perf_counter() - start
    output = log_path.read_text(encoding="utf-8")
    result = check.summarize(output) if has_passed else f"**failed**: {get_last_line(output)}"
    gc.collect()  # A runner has reference cycles, which would keep its GPU memory allocated.
    return has_passed, f"| {check.name} | {result.replace('|', '/')} | {seconds:.0f} |"


def main(argv: list[str] | None = None) -> int:
    """Run every check, and return 1 if any failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--cub", type=Path, required=True, help="CUB-200-2011, or a part of it")
    parser.add_argument(
        "--photos",
        dest="image_root",
        type=Path,
        required=True,
        help="a small dataset, for the default config",
    )
    parser.add_argument("--out", type=Path, default=Path("work_dirs/gpu"), help="%(default)s")
    parser.add_argument("--rehearse", action="store_true", help="tiny, untrained networks")
    args = parser.parse_args(argv)
    try:
        device = choose_device(args.device)
    except UserError as error:
        raise SystemExit(f"error: {error}") from error
    for flag, root in (("--cub", args.cub), ("--photos", args.image_root)):
        if not root.is_dir():
            raise SystemExit(f"error: {root} is not a directory: give another {flag}")

    args.out.mkdir(parents=True, exist_ok=True)
    directory = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d_%H%M%S_"), dir=args.out))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    title = f"{'A rehearsal on' if args.rehearse else 'On'} {name}, with torch {torch.__version__}"
    lines = [f"{title}:", "", "| Check | Result | Seconds |", "|---|---|---|"]
    print(*lines, sep="\n", flush=True)
    failure_count = 0
    for index, check in enumerate(iter_checks(args, device, directory), 1):
        has_passed, row = run_check(check, directory / f"{index}.log")
        if not has_passed:
            failure_count += 1
        lines.append(row)
        print(row, flush=True)
        (directory / "results.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(f"\nThe table is {directory / 'results.md'}, with each row's log beside it.")
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
