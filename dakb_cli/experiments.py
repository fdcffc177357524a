"""The commands that tabulate several methods: ``compare`` for accuracy, ``benchmark`` for cost."""

import argparse
import os

from .options import (
    Subparsers,
    add_config_options,
    add_device_options,
    add_label_column,
    add_training_options,
    get_config_options,
    parse_positive_int,
)
from .output import print_lines

_TABLE_NAMES = ("power", "head", "growth", "step", "predict", "loading")


def add_commands(commands: Subparsers) -> None:
    """Add ``compare`` and ``benchmark`` to the subparsers ``commands``."""
    _add_compare_command(commands)
    _add_benchmark_command(commands)


def _add_compare_command(commands: Subparsers) -> None:
    parser = commands.add_parser("compare", help="train several models and tabulate them")
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="STUDY_OR_CONFIG",
        help="studies, such as dakb_tables, or configs; the first config is the baseline",
    )
    parser.add_argument(
        "--data-root",
        nargs="+",
        required=True,
        metavar="DIR",
        help="benchmarks, directories of images or CSV files",
    )
    parser.add_argument(
        "--work-dir", default="work_dirs/compare", metavar="DIR", help="default: %(default)s"
    )
    add_label_column(parser)
    parser.add_argument(
        "--seeds", type=parse_positive_int, default=1, metavar="N", help="runs per row"
    )
    parser.add_argument(
        "--rows", nargs="+", metavar="NAME", help="run only these rows and the baseline"
    )
    add_config_options(parser)
    add_device_options(parser)
    add_training_options(parser)
    parser.add_argument("--force", action="store_true", help="let the tables replace any file")
    parser.add_argument(
        "--keep-features", action="store_true", help="keep the shared features for the next call"
    )
    parser.set_defaults(command=_run_compare)


def _run_compare(args: argparse.Namespace) -> int:
    from dakb_mm.apps.compare import ComparisonSettings, load_studies, run_comparison
    from dakb_mm.utils.errors import UserError

    settings = ComparisonSettings(
        seed_count=args.seeds,
        image_size=args.image_size,
        holdout=args.holdout,
        label_column=args.label_column,
        amp=args.amp,
        keep_features=args.keep_features,
        force=args.force,
        options=get_config_options(args),
    )
    studies = load_studies(args.sources, args.rows)
    result = run_comparison(studies, args.data_root, args.work_dir, settings)
    for path in result.table_paths:
        table_lines = path.read_text(encoding="utf-8").splitlines()
        print_lines(["", *table_lines, "", f"Saved as {path}, with a .csv and a .png beside it."])
    if result.failures:
        raise UserError(f"these rows are missing: {'; '.join(result.failures)}")
    return 0


def _add_benchmark_command(commands: Subparsers) -> None:
    parser = commands.add_parser(
        "benchmark", help="time the pooling and its baselines on this device"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=_TABLE_NAMES,
        default=_TABLE_NAMES,
        help="print only these tables",
    )
    parser.add_argument("--batch-size", type=parse_positive_int, default=20, metavar="N")
    parser.add_argument("--channels", type=parse_positive_int, default=512, metavar="N")
    parser.add_argument("--image-size", type=parse_positive_int, default=448, metavar="PX")
    parser.add_argument(
        "--repeats", type=parse_positive_int, default=3, metavar="N", help="timed runs"
    )
    parser.add_argument("--amp", action="store_true", help="train in mixed precision")
    parser.add_argument("--compile", action="store_true", help="compile the neck and the head")
    parser.add_argument("--device", help="default: a GPU if any")
    parser.set_defaults(command=_run_benchmark)


def _run_benchmark(args: argparse.Namespace) -> int:
    # The profiler that measures memory would otherwise log each start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    import torch
    from mmengine.logging import MMLogger

    from dakb_mm.apps.benchmark import TABLES, BenchmarkSettings
    from dakb_mm.utils.devices import choose_device, enable_tf32_matmul, report_out_of_memory
    from dakb_mm.utils.errors import UserError

    if args.image_size < 64:
        raise UserError(f"--image-size must be 64 or more, not {args.image_size}")
    MMLogger.get_current_instance().setLevel("WARNING")
    device = choose_device(args.device)
    on_gpu = device.type == "cuda"
    torch.backends.cudnn.benchmark = on_gpu
    settings = BenchmarkSettings(
        device,
        args.batch_size,
        args.channels,
        args.image_size,
        args.repeats,
        args.amp,
        args.compile,
    )
    threads = f"{device}, {torch.get_num_threads()} threads"
    device_name = torch.cuda.get_device_name(device) if on_gpu else threads
    print(
        f"{device_name}, torch {torch.__version__}; batch {settings.batch_size}, "
        f"{settings.channels} channels, {settings.map_size**2} positions; "
        f"median of {settings.repeats}. Errors are the batch's worst, against float64."
    )
    with enable_tf32_matmul(), report_out_of_memory("in the benchmark: lower --batch-size"):
        for name in args.only:
            title, iter_rows = TABLES[name]
            print(f"\n{title}:\n", flush=True)
            for index, row in enumerate(iter_rows(settings)):
                print("|", " | ".join(row), "|", flush=True)
                if index == 0:
                    print("|---" * len(row) + "|")
    return 0
