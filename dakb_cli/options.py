"""Flags that several commands share, and the translation between flags and config keys."""

import argparse
from typing import Any, TypeAlias

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

# The default of ``dakb train`` and ``dakb label``, which must agree to share a feature cache.
DEFAULT_CONFIG = "dakb_best_own"

# Arguments are identified by their names in the parsed namespace, such as ``image_size``.
_DATASET_KEYS_BY_ARGUMENT = {
    "image_size": ("pipeline",),
    "no_flip": ("pipeline",),
    "holdout": ("holdout", "split"),
    "label_column": ("label_column",),
}
_KEY_BY_ARGUMENT = {
    "amp": "precision",
    "class_prior": "train_cfg.class_prior",
    "no_names": "train_cfg.use_names",
}
# The library's error messages name these keys in backquotes.
_ARGUMENT_BY_MESSAGE_KEY = {
    "batch_size": "batch_size",
    "data_root": "data_root",
    "holdout": "holdout",
    "label_column": "label_column",
    "launcher": "launcher",
    "options": "cfg_options",
    "resume": "resume",
    "work_dir": "work_dir",
}


class _ConfigOptionsAction(argparse.Action):
    """mmengine's ``DictAction``, imported only if the flag is given."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        from mmengine.config import DictAction

        for value in values:
            if "=" not in value:
                parser.error(f"--cfg-options takes K=V, not {value!r}")
        DictAction(self.option_strings, self.dest)(parser, namespace, values)


def parse_positive_int(text: str) -> int:
    """Convert an argument to an integer of 1 or more, for argparse's ``type``."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    """Add the positional argument ``MODEL``."""
    parser.add_argument(
        "model", metavar="MODEL", help="a work dir, a checkpoint, an exported directory or a hub id"
    )


def add_config_options(parser: argparse.ArgumentParser) -> None:
    """Add ``--image-size`` and ``--cfg-options``."""
    parser.add_argument("--image-size", type=int, metavar="PX", help="the side of the input crop")
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action=_ConfigOptionsAction,
        metavar="K=V",
        help="override config values",
    )


def add_label_column(parser: argparse.ArgumentParser) -> None:
    """Add ``--label-column``."""
    parser.add_argument("--label-column", metavar="NAME", help="the column that holds the labels")


def add_device_options(parser: argparse.ArgumentParser) -> None:
    """Add ``--device``, ``--full-precision`` and ``--import``."""
    parser.add_argument("--device", help="cpu, cuda, cuda:1, mps... (default: a GPU if any)")
    parser.add_argument("--full-precision", action="store_true", help="use float32 throughout")
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="import a module that registers custom classes",
    )


def add_training_options(parser: argparse.ArgumentParser) -> None:
    """Add ``--amp`` and ``--holdout``."""
    parser.add_argument("--amp", action="store_true", help="train in mixed precision on any device")
    parser.add_argument(
        "--holdout",
        type=float,
        metavar="FRACTION",
        help="validate on this fraction of the training images",
    )


def format_flag(argument_name: str) -> str:
    """Return the flag for a name in the parsed namespace: ``--work-dir`` for ``work_dir``."""
    return f"--{argument_name.replace('_', '-')}"


def get_config_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the config values that flags set, by dotted key. ``--cfg-options`` takes priority."""
    values = vars(args)
    options: dict[str, Any] = {}
    if args.device:
        options["device"] = args.device
    if args.full_precision:
        options["precision"] = "full"
    if values.get("no_names"):
        options["train_cfg.use_names"] = False
    prior = values.get("class_prior")
    if prior:
        options["train_cfg.class_prior"] = prior if len(prior) > 1 else prior[0]
    for key, value in (args.cfg_options or {}).items():
        # With --tta, MMPretrain's test.py addresses the model through its wrapper.
        options[key.replace("model.module.", "model.") if values.get("tta") else key] = value
    return options


def list_overrides(args: argparse.Namespace) -> list[str]:
    """Return the config keys that the user set explicitly, each of which must have an effect."""
    return [*_get_flags_by_override(args), *(args.cfg_options or ())]


def _get_flags_by_override(args: argparse.Namespace) -> dict[str, str]:
    values = vars(args)
    # Only ``dakb train`` has --resume, and ``dakb test`` reads only the test split.
    splits = ("train", "val", "test") if "resume" in values else ("test",)
    flags = {key: format_flag(name) for name, key in _KEY_BY_ARGUMENT.items() if values.get(name)}
    for name, keys in _DATASET_KEYS_BY_ARGUMENT.items():
        if values.get(name):
            for split in splits:
                flags |= {f"{split}_dataloader.dataset.{key}": format_flag(name) for key in keys}
    flags.pop("test_dataloader.dataset.split", None)  # A hold-out does not change the test split.
    return flags


def replace_keys_by_flags(message: str, args: argparse.Namespace) -> str:
    """Replace each backquoted config key in an error message by the flag that sets it.

    Args:
        message: An error message from the library.
        args: The parsed arguments. A flag that this command lacks is never suggested.

    Returns:
        The message to print.
    """
    values = vars(args)
    replacements = {"batch_size": "the batch size", "max_epochs": "train_cfg.max_epochs"}
    if "fine_tune" in values:
        replacements["max_epochs"] += " or add --fine-tune EPOCHS"
    if values.get("amp"):
        replacements["precision=mixed"] = "--amp"
    for key, name in _ARGUMENT_BY_MESSAGE_KEY.items():
        if name in values:
            replacements[key] = format_flag(name)
    for key, replacement in (replacements | _get_flags_by_override(args)).items():
        message = message.replace(f"`{key}`", replacement)
    return message
