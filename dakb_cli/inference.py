"""The commands that use a trained model: predict, explain, report, info and export."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from .options import (
    Subparsers,
    add_device_options,
    add_label_column,
    add_model_argument,
    parse_positive_int,
)
from .output import escape_control_characters, print_lines

if TYPE_CHECKING:
    from dakb_mm.apis.predictor import Predictor
    from dakb_mm.apps.predict.writers import PredictionRows
    from dakb_mm.utils.files import OutputManifest

_MAX_PATH_WIDTH = 60
_DEFAULT_TOP_K = 3


def add_commands(commands: Subparsers) -> None:
    """Add this module's commands to the subparsers ``commands``."""

    def add_command(
        name: str, summary: str, function: Callable[[argparse.Namespace], int]
    ) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=summary)
        add_model_argument(parser)
        add_device_options(parser)
        parser.add_argument("--force", action="store_true", help="let --out replace any file")
        parser.add_argument(
            "--batch-size",
            type=parse_positive_int,
            metavar="N",
            help="default: chosen for the device",
        )
        parser.set_defaults(command=function, command_name=name)
        return parser

    parser = add_command("predict", "predict the class of each image", _run_predict)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="images, or directories of them")
    parser.add_argument("--out", metavar="FILE", help="write a .csv or .json file")
    parser.add_argument(
        "--top-k",
        type=parse_positive_int,
        metavar="K",
        help=f"default: {_DEFAULT_TOP_K}, or every class of a multi-label model",
    )
    parser.add_argument("--flip", action="store_true", help="average with the mirror image")
    parser.add_argument(
        "--accept",
        type=float,
        metavar="PRECISION",
        help="selective prediction: accept the predictions that reach this precision, such as 0.98",
    )
    parser.add_argument(
        "--sort-into", metavar="DIR", help="copy each image to a subdirectory for its class"
    )
    parser.add_argument("--link", action="store_true", help="sort links instead of copies")

    parser = add_command("explain", "draw class activation maps", _run_explain)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="images, or directories of them")
    parser.add_argument("--out", metavar="DIR", required=True)
    parser.add_argument("--channels", action="store_true", help="also draw the strongest channels")

    parser = add_command("report", "write an evaluation as one HTML page", _run_report)
    parser.add_argument("--out", metavar="FILE.html", required=True)
    parser.add_argument("--data-root", metavar="DIR", help="default: the training run's data root")
    add_label_column(parser)

    parser = commands.add_parser("info", help="print a model's metadata")
    add_model_argument(parser)
    parser.set_defaults(command=_run_info)

    parser = add_command("export", "write a portable model directory or an ONNX file", _run_export)
    parser.add_argument("--out", metavar="DIR_OR_FILE.onnx", required=True)
    parser.add_argument(
        "--crops", action="store_true", help="ONNX: leave resizing and cropping to the caller"
    )
    parser.add_argument(
        "--int8", action="store_true", help="ONNX: quantise the weights, to a quarter of the size"
    )
    parser.add_argument(
        "--check-on",
        nargs="+",
        metavar="PATH",
        help="ONNX: verify the file on these images (default: generated images)",
    )


def load_predictor(args: argparse.Namespace) -> "Predictor":
    """Load ``args.model``, with the device, precision and batch size that the flags select."""
    from mmengine.logging import MMLogger

    from dakb_mm.apis.predictor import Predictor

    # mmengine logs to standard output, which carries the command's results.
    MMLogger.get_current_instance().setLevel("ERROR")
    precision = "full" if args.full_precision else "auto"
    return Predictor(args.model, args.device, vars(args).get("batch_size"), precision)


def _start_command(
    args: argparse.Namespace, output_file: str | None = None
) -> tuple["Predictor", "OutputManifest"]:
    """Check that ``output_file`` may be written, then load the model and print its warnings."""
    from dakb_mm.utils.files import OutputManifest

    outputs = OutputManifest(args.command_name, args.force)
    if output_file:
        outputs.require_replaceable(output_file)
    predictor = load_predictor(args)
    print_lines(predictor.warnings, sys.stderr)
    return predictor, outputs


def _list_images(inputs: list[str], excluded_directory: str | None = None) -> list[str]:
    """Return the image paths in ``inputs``, and print which files are skipped."""
    from dakb_mm.datasets.file_tree import find_images

    paths, skipped_lines = find_images(inputs, excluded_directory)
    print_lines(skipped_lines, sys.stderr)
    return paths


def _report_failures(failure_count: int, image_count: int) -> int:
    """Print how many images were unusable, if any, and return the exit status."""
    if not failure_count:
        return 0
    print(f"error: {failure_count} of {image_count} images could not be used", file=sys.stderr)
    return 1


def _run_predict(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from dakb_mm.apps.predict.job import PredictionJob, open_journal
    from dakb_mm.apps.predict.sorting import ImageSorter
    from dakb_mm.apps.predict.writers import write_predictions_csv, write_predictions_json
    from dakb_mm.models.contract import require_single_label
    from dakb_mm.utils.devices import choose_device, set_current_device
    from dakb_mm.utils.errors import UserError

    if "LOCAL_RANK" in os.environ and str(choose_device(args.device)) == "cuda":
        set_current_device(choose_device(f"cuda:{os.environ['LOCAL_RANK']}"))

    def build_job(predictor: "Predictor", paths: list[str]) -> PredictionJob:
        top_k = predictor.resolve_top_k(args.top_k, _DEFAULT_TOP_K)
        return PredictionJob(predictor, paths, top_k=top_k, flip=args.flip, accept=args.accept)

    if os.environ.get("RANK", "0") != "0":
        # Rank 0 distributes the images, and receives the predictions.
        list(build_job(load_predictor(args), []).iter_predictions())
        return 0

    if args.link and not args.sort_into:
        raise UserError("--link is for sorting: add --sort-into DIR")
    sort_directory = Path(args.sort_into).expanduser() if args.sort_into else None
    paths = _list_images(args.paths, str(sort_directory or ""))
    predictor, outputs = _start_command(args, args.out)
    if args.accept is not None:
        print(predictor.acceptance(args.accept, args.flip).describe(), file=sys.stderr)
    if sort_directory:
        require_single_label(predictor.network, "--sort-into", "use --out FILE.csv")
    job = build_job(predictor, paths)
    sorter = ImageSorter(sort_directory, args.paths, args.link) if sort_directory else None
    counts = Counter[str]()

    def process_rows(rows: "PredictionRows") -> "PredictionRows":
        """Pass the rows through, while showing progress, counting them and sorting the images."""
        # Rows that are printed to a terminal make a progress bar redundant.
        is_quiet = not args.out and sys.stdout.isatty()
        for path, prediction in tqdm(rows, "Predicting", len(paths), delay=2, disable=is_quiet):
            if prediction.error:
                counts["error"] += 1
                tqdm.write(escape_control_characters(prediction.error), file=sys.stderr)
            if prediction.unfamiliar:
                counts["ood"] += 1
            if sorter:
                sorter.add_image(path, prediction)
            yield path, prediction

    if args.out:
        output_path = Path(args.out).expanduser()
        with (
            outputs.write_file(output_path, (".csv", ".json")) as temporary_path,
            open_journal(output_path) as journal,
        ):
            # The name is fixed, so the next attempt overwrites the file of a killed process.
            draft = Path(journal.name).with_name("table")
            rows = process_rows(job.iter_predictions(journal))
            with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                if output_path.suffix.lower() == ".csv":
                    top_k = predictor.resolve_top_k(args.top_k, _DEFAULT_TOP_K)
                    top_k = min(top_k, len(predictor.classes))
                    write_predictions_csv(rows, file, top_k, output_path.parent)
                else:
                    write_predictions_json(rows, file)
            # The user may have added labels to the file during the job.
            outputs.require_replaceable(output_path)
            draft.replace(temporary_path)
        print(f"Wrote {len(paths) - counts['error']} predictions to {args.out}")
    else:
        _print_predictions(
            process_rows(job.iter_predictions()), min(_MAX_PATH_WIDTH, max(map(len, paths)))
        )
    if counts["ood"]:
        note = "are marked unfamiliar: they are out of distribution, so check their predictions"
        print(f"{counts['ood']} of {len(paths)} images {note}.", file=sys.stderr)
    if sorter:
        print_lines([sorter.format_summary()], sys.stderr)
    return _report_failures(counts["error"], len(paths))


def _print_predictions(rows: "PredictionRows", path_width: int) -> None:
    for path, prediction in rows:
        if not prediction.top:
            continue
        columns = [path.ljust(path_width)]
        if prediction.decision:
            columns.append(prediction.decision)
        columns += [f"{probability:6.1%} {name}" for name, probability in prediction.top.items()]
        if prediction.unfamiliar:
            columns.append("(unfamiliar)")
        print(escape_control_characters("  ".join(columns)))


def _run_explain(args: argparse.Namespace) -> int:
    from dakb_mm.apps.report.explanation_page import INDEX_FILE_NAME, write_explanations

    paths = _list_images(args.paths, excluded_directory=args.out)
    predictor, _ = _start_command(args)
    errors = write_explanations(predictor, paths, args.out, args.force, args.channels)
    print_lines(errors, sys.stderr)
    print(f"Drew {len(paths) - len(errors)} explanations: open {Path(args.out, INDEX_FILE_NAME)}")
    return _report_failures(len(errors), len(paths))


def _run_report(args: argparse.Namespace) -> int:
    from dakb_mm.apps.report import write_report

    predictor, outputs = _start_command(args, args.out)
    scored = write_report(
        predictor, args.out, data_root=args.data_root, label_column=args.label_column
    )
    outputs.record(args.out)
    print_lines(scored.notes)
    print(f"Measured on {scored.score.describe_images()}:")
    for name, (value, low, high) in scored.accuracies.items():
        print(f"{name}: {value:.1f}% (95% interval {low:.1f} to {high:.1f})")
    print(f"Open {args.out}")
    return 0


def _run_info(args: argparse.Namespace) -> int:
    from dakb_mm.apis.model_card import summarize_model
    from dakb_mm.checkpoints import read_checkpoint

    record = read_checkpoint(args.model).require_record()
    for heading, lines in summarize_model(record).items():
        print_lines([heading, *(f"  {line}" for line in lines)])
    return 0


def _run_export(args: argparse.Namespace) -> int:
    from dakb_mm.apis.model_card import export_model_directory
    from dakb_mm.utils.errors import UserError

    output_path = Path(args.out).expanduser()
    if output_path.suffix and not (args.out.endswith(("/", os.sep)) or output_path.is_dir()):
        return _export_onnx(args)
    if args.check_on or args.crops or args.int8:
        raise UserError("--check-on, --crops and --int8 are for ONNX: end --out in .onnx")
    predictor, outputs = _start_command(args)
    export_model_directory(predictor, output_path, outputs)
    print_lines([f"Wrote {args.out}. Every command takes that directory as its MODEL."])
    return 0


def _export_onnx(args: argparse.Namespace) -> int:
    from dakb_mm.apis.export.onnx_export import export_onnx
    from dakb_mm.images import ImageRecord, require_decodable_images

    images = _list_images(args.check_on) if args.check_on else []
    require_decodable_images([ImageRecord(path) for path in images])
    predictor, outputs = _start_command(args, args.out)
    check = export_onnx(predictor, args.out, images, args.crops, args.int8)
    outputs.record(args.out)
    print_lines(check.mismatches, sys.stderr)
    print(
        f"Wrote {args.out}. onnxruntime gives predict's top-1 on {check.top1_match_count} of "
        f"{check.image_count} {'images' if images else 'generated images'}; "
        f"probabilities differ by at most {check.max_difference:.1e}."
    )
    return 0
