"""``dakb train`` and ``dakb test``."""

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import mm_flags
from .inference import load_predictor
from .options import (
    DEFAULT_CONFIG,
    Subparsers,
    add_config_options,
    add_device_options,
    add_label_column,
    add_model_argument,
    add_training_options,
    format_flag,
    get_config_options,
    list_overrides,
    parse_positive_int,
)
from .output import print_lines

if TYPE_CHECKING:
    from mmengine.config import Config

    from dakb_mm.apis import RunResult

_CONFIG_HELP = "a config file, or a shipped name such as dakb_vgg16_cub"
# These arguments of ``dakb test`` need the runner's test loop, and so a config.
_TEST_LOOP_ARGUMENTS = ("out", "out_item", "amp", "tta", "show", "show_dir")


def add_commands(commands: Subparsers) -> None:
    """Add ``train`` and ``test`` to the subparsers ``commands``."""
    parser = commands.add_parser("train", help="train a model")
    parser.add_argument("config", nargs="?", help=f"{_CONFIG_HELP} (default: {DEFAULT_CONFIG})")
    _add_shared_options(parser)
    parser.add_argument(
        "--resume",
        nargs="?",
        const=True,
        default=False,
        metavar="CHECKPOINT",
        help="continue from the work dir's newest checkpoint, or from this one",
    )
    add_training_options(parser)
    parser.add_argument(
        "--fine-tune", type=parse_positive_int, metavar="EPOCHS", help="also train the backbone"
    )
    parser.add_argument("--no-flip", action="store_true", help="never mirror a training image")
    parser.add_argument(
        "--class-prior",
        nargs="+",
        metavar="PRIOR",
        help="the class frequencies of new images: equal (default), training, or NAME=FRACTION ...",
    )
    parser.add_argument(
        "--no-names", action="store_true", help="do not use the class names as a zero-shot prior"
    )
    parser.add_argument(
        "--verbose", action="store_true", help="show the runner's full log, if there is a runner"
    )
    mm_flags.add_train_flags(parser)
    parser.set_defaults(command=_run_train)

    parser = commands.add_parser("test", help="score a trained model")
    parser.add_argument(
        "config", nargs="?", help=f"{_CONFIG_HELP}; needed only to change how the model is tested"
    )
    add_model_argument(parser)
    _add_shared_options(parser)
    mm_flags.add_test_flags(parser)
    parser.set_defaults(command=_run_test)


def _add_shared_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data-root", metavar="DIR", help="a directory or an annotation table")
    add_label_column(parser)
    parser.add_argument("--work-dir", metavar="DIR", help="default: work_dirs/<name>")
    add_config_options(parser)
    add_device_options(parser)
    parser.add_argument(
        "--launcher", choices=("none", "pytorch", "slurm", "mpi"), help="for distributed runs"
    )


def _get_config_kwargs(args: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments of ``load_config`` that both commands have."""
    return {
        "data_root": args.data_root,
        "work_dir": args.work_dir,
        "image_size": args.image_size,
        "label_column": args.label_column,
        "options": get_config_options(args),
    }


def _apply_script_flags(cfg: "Config", args: argparse.Namespace) -> None:
    from dakb_mm.utils.errors import UserError

    if args.amp and cfg.get("precision") == "full":
        raise UserError("--amp contradicts full precision: leave one of them out")
    mm_flags.apply_flags(cfg, args)


def _run_train(args: argparse.Namespace) -> int:
    from dakb_mm.apis import load_config, train
    from dakb_mm.apis.config import uses_custom_dataset
    from dakb_mm.utils.errors import UserError

    if args.config is None and args.data_root is None:
        raise UserError("give --data-root with a directory of images, or a config like dakb_demo")
    cfg = load_config(
        args.config or DEFAULT_CONFIG,
        holdout=args.holdout,
        flip=not args.no_flip,
        fine_tune=args.fine_tune,
        **_get_config_kwargs(args),
    )
    _apply_script_flags(cfg, args)
    if args.amp:
        cfg.precision = "mixed"
    is_brief = not args.verbose and uses_custom_dataset(cfg)
    if is_brief:
        cfg.brief_log = True
    result = train(
        cfg,
        resume=args.resume == "auto" or args.resume,
        launcher=args.launcher,
        overrides=list_overrides(args),
        always_use_runner=args.always_use_runner,
    )
    _print_result(result, show_next_commands=is_brief)
    return 0


def _run_test(args: argparse.Namespace) -> int:
    if args.config is None:
        _require_no_config_flags(args)
        result = _score_without_config(args)
    else:
        result = _score_with_config(args)
    _print_result(result)
    return 0


def _require_no_config_flags(args: argparse.Namespace) -> None:
    from dakb_mm.utils.errors import UserError

    for name in ("image_size", "cfg_options", "work_dir", "launcher", *_TEST_LOOP_ARGUMENTS):
        if vars(args)[name]:
            raise UserError(
                f"{format_flag(name)} changes a config, and a model is tested as it was "
                "trained: leave it out, or give a config before the model"
            )


def _score_with_config(args: argparse.Namespace) -> "RunResult":
    from dakb_mm.apis import evaluate, load_config
    from dakb_mm.datasets.base import EmptySplitError

    cfg = load_config(args.config, **_get_config_kwargs(args))
    _apply_script_flags(cfg, args)
    overrides = list_overrides(args)
    try:
        return evaluate(cfg, args.model, launcher=args.launcher, overrides=overrides)
    except EmptySplitError:
        if args.data_root or overrides or any(vars(args)[name] for name in _TEST_LOOP_ARGUMENTS):
            raise
        # The model was trained on all of the config's images, so use its out-of-fold score.
        return _score_without_config(args)


def _score_without_config(args: argparse.Namespace) -> "RunResult":
    from dakb_mm.apis import RunResult
    from dakb_mm.apis.testing import score_model

    predictor = load_predictor(args)
    scored = score_model(predictor, args.data_root, args.label_column)
    notes = [*predictor.record.state.warnings, *scored.notes]
    return RunResult(str(predictor.path), [scored.score], notes)


def _quote_path(path: Path) -> str:
    """Return ``path`` as a shell argument that cannot be mistaken for a flag."""
    text = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return shlex.quote(f"./{text}" if text.startswith("-") else text)


def _print_result(result: "RunResult", show_next_commands: bool = False) -> None:
    from mmengine.dist import is_main_process

    if not is_main_process():
        return
    lines = ["", f"Model: {result.checkpoint}", *result.notes]
    lines += [score.format_line() for score in result.scores]
    if show_next_commands and result.checkpoint:
        work_dir = _quote_path(Path(result.checkpoint).parent)
        lines += ["", f"Next: dakb report {work_dir} --out report.html"]
        lines.append(f"      dakb predict {work_dir} NEW_IMAGES")
    print_lines(lines)
