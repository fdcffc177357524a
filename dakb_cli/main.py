"""Dispatches to a subcommand, and reports a user error in one line."""

import argparse
import importlib
import io
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from . import data, experiments, inference, training, web
from .options import replace_keys_by_flags

# Fragments of the errors that mmengine's registries raise for a misspelt name in a config.
_CONFIG_TYPO_MESSAGES = ("got an unexpected keyword argument", "is not in the ")


def _read_version() -> str:
    """Run version.py directly: importing the package is slow and a checkout has no metadata."""
    return runpy.run_path(str(Path(__file__).parent.parent / "dakb_mm/version.py"))["__version__"]


def _import_modules(modules: Sequence[str]) -> None:
    from dakb_mm.utils.errors import UserError

    for name in modules:
        sys.path.append(".")  # A console script does not search the working directory.
        try:
            importlib.import_module(name.removesuffix(".py"))
        except ModuleNotFoundError as error:
            raise UserError(f"cannot import {name} ({error}): give a module's name") from error


def build_parser() -> argparse.ArgumentParser:
    """Build the parser of all commands, without importing ``dakb_mm``."""
    parser = argparse.ArgumentParser(prog="dakb", description="Fine-grained image classification.")
    parser.add_argument("--version", action="version", version=_read_version())
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (training, inference, web, data, experiments):
        module.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None, always_use_runner: bool = False) -> int:
    """Run a command.

    Args:
        argv: The arguments. The default is ``sys.argv[1:]``.
        always_use_runner: Train through MM's runner even if the config does not need one.

    Returns:
        The exit status.
    """
    args = build_parser().parse_args(argv)
    args.always_use_runner = always_use_runner

    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal that cannot show a class name must not end the run.
        sys.stdout.reconfigure(errors="backslashreplace")

    try:
        from dakb_mm.images import raise_pixel_limit
        from dakb_mm.utils.devices import choose_device, set_current_device
        from dakb_mm.utils.errors import UserError
    except ModuleNotFoundError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1

    try:
        raise_pixel_limit()
        _import_modules(vars(args).get("imports", ()))
        if ":" in (vars(args).get("device") or ""):
            set_current_device(choose_device(args.device))
        return args.command(args)
    except (UserError, OSError) as error:
        message = replace_keys_by_flags(str(error), args)
    except (TypeError, KeyError) as error:
        if not any(fragment in str(error) for fragment in _CONFIG_TYPO_MESSAGES):
            raise
        message = f"{error.args[0].partition('. ')[0]}: check that name in the config"
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    print(f"error: {message}", file=sys.stderr)
    return 1
