"""``dakb data check`` and ``dakb data download``."""

import argparse
from pathlib import Path

from .options import Subparsers, add_label_column
from .output import print_lines

_MAX_LISTED = 20


def add_commands(commands: Subparsers) -> None:
    """Add ``data`` and its subcommands to the top-level subparsers."""
    group = commands.add_parser("data", help="check or download a dataset")
    subcommands = group.add_subparsers(required=True, metavar="COMMAND")

    parser = subcommands.add_parser("check", help="count images; find unusable ones and duplicates")
    parser.add_argument("root", metavar="DIR", help="a directory or an annotation table")
    add_label_column(parser)
    parser.set_defaults(command=_run_check)

    parser = subcommands.add_parser("download", help="download and unpack a benchmark")
    parser.add_argument("name", choices=("cub", "aircraft"))
    parser.add_argument("--dest", default="data", metavar="DIR", help="unpack into this directory")
    parser.set_defaults(command=_run_download)


def _run_download(args: argparse.Namespace) -> int:
    from dakb_mm.datasets.download import SOURCES, download_dataset

    source = SOURCES[args.name]
    print(f"{source.directory_name}: {source.terms}.")
    print(f"Ready in {download_dataset(source, Path(args.dest).expanduser())}")
    return 0


def _run_check(args: argparse.Namespace) -> int:
    from dakb_mm.apis.data_report import inspect_data

    report = inspect_data(args.root, args.label_column)
    print_lines(report.summary)
    _print_section("Unlabelled images", report.unlabelled, _MAX_LISTED)
    lines = [f"{path}: {cause}" for path, cause in report.unusable.items()]
    _print_section("Unusable images", lines)
    for scope, duplicates in (("splits", report.leaks), ("classes", report.conflicts)):
        lines = [" = ".join(image.name for image in images) for images in duplicates]
        _print_section(f"Duplicates, perhaps mirrored or rotated, in different {scope}", lines)
    lines = []
    for name, images in report.leaking_groups.items():
        examples = {image.split: f"{image.name} in {image.split}" for image in images}
        lines.append(f"{name}: {', '.join(examples.values())}")
    _print_section("Groups that leak between splits", lines)
    lines = [
        f"{len(images)} images, from {images[0].name} to {images[-1].name}"
        for images in report.similar_images
    ]
    _print_section("Similar images in different splits, kept as distinct", lines, _MAX_LISTED)
    if report.unusable or report.leaks or report.conflicts or report.leaking_groups:
        return 1
    print("\nEvery image is usable, and no image is in two splits or classes.")
    return 0


def _print_section(title: str, lines: list[str], max_lines: int | None = None) -> None:
    if not lines:
        return
    print(f"\n{title} ({len(lines)}):")
    print_lines(f"  {line}" for line in lines[:max_lines])
    if max_lines is not None and len(lines) > max_lines:
        print(f"  and {len(lines) - max_lines} more")
