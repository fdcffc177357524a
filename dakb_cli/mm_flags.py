"""The flags that ``train`` and ``test`` share with MMPretrain's scripts, and their config keys."""

import argparse
import os
from typing import TYPE_CHECKING, Any

from .options import parse_positive_int

if TYPE_CHECKING:
    from mmengine.config import Config

_LOADER_KEYS = ("train_dataloader", "val_dataloader", "test_dataloader")
_LOADER_OPTION_BY_ARGUMENT = {
    "no_pin_memory": "pin_memory",
    "no_persistent_workers": "persistent_workers",
}
_SUFFIXES_BY_OUT_ITEM = {
    "pred": (".pkl", ".pickle"),
    "metrics": (".json", ".yaml", ".yml", ".pkl", ".pickle"),
}


def add_train_flags(parser: argparse.ArgumentParser) -> None:
    """Add the remaining flags of MMPretrain's ``train.py``."""
    parser.add_argument("--no-validate", action="store_true", help="never run validation")
    parser.add_argument(
        "--auto-scale-lr", action="store_true", help="scale the learning rate with the batch size"
    )
    parser.add_argument(
        "--no-persistent-workers", action="store_true", help="restart the loader workers each epoch"
    )
    _add_shared_flags(parser)


def add_test_flags(parser: argparse.ArgumentParser) -> None:
    """Add the remaining flags of MMPretrain's ``test.py``."""
    parser.add_argument("--out", metavar="FILE", help="write the predictions or the metrics")
    parser.add_argument(
        "--out-item", choices=("metrics", "pred"), help="what --out writes (default: pred)"
    )
    parser.add_argument("--amp", action="store_true", help="test in mixed precision")
    parser.add_argument(
        "--tta", action="store_true", help="test-time augmentation (default: a horizontal flip)"
    )
    parser.add_argument("--show", action="store_true", help="show the predictions in a window")
    parser.add_argument("--show-dir", metavar="DIR", help="save images of the predictions")
    parser.add_argument(
        "--interval", type=parse_positive_int, default=1, metavar="N", help="show every Nth image"
    )
    parser.add_argument(
        "--wait-time", type=float, default=2, metavar="SECONDS", help="the duration of each window"
    )
    _add_shared_flags(parser)


def _add_shared_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-pin-memory", action="store_true", help="disable pinned memory")
    parser.add_argument(
        "--local_rank", "--local-rank", type=int, metavar="N", help="set by the launcher"
    )


def apply_flags(cfg: "Config", args: argparse.Namespace) -> None:
    """Set the config keys of these flags in ``cfg``. ``--cfg-options`` takes priority."""
    from dakb_mm.apis.config import apply_options

    values = vars(args)
    if args.local_rank is not None:
        os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
    options: dict[str, Any] = {}
    if values.get("no_validate"):
        cfg.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
    if values.get("auto_scale_lr"):
        options["auto_scale_lr.enable"] = True
    for argument, option in _LOADER_OPTION_BY_ARGUMENT.items():
        if values.get(argument):
            options |= {f"{loader}.{option}": False for loader in _LOADER_KEYS if cfg.get(loader)}
    if "tta" in values:
        options |= _get_test_options(cfg, args)
        _add_output_writer(cfg, args)
    overridden = args.cfg_options or {}
    apply_options(cfg, {key: value for key, value in options.items() if key not in overridden})


def _get_test_options(cfg: "Config", args: argparse.Namespace) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if args.amp:
        options["test_cfg.fp16"] = True
    if args.tta:
        options["tta"] = True
    if args.show or args.show_dir:
        hook = {
            "type": "VisualizationHook",
            **((cfg.get("default_hooks") or {}).get("visualization") or {}),
            "enable": True,
            "show": args.show,
            "wait_time": args.wait_time,
            "out_dir": args.show_dir,
            "interval": args.interval,
        }
        options |= {f"default_hooks.visualization.{name}": value for name, value in hook.items()}
    return options


def _add_output_writer(cfg: "Config", args: argparse.Namespace) -> None:
    from dakb_mm.utils.errors import UserError

    if not args.out:
        if args.out_item:
            raise UserError("--out-item needs --out with the output file")
        return
    item = args.out_item or "pred"
    suffixes = _SUFFIXES_BY_OUT_ITEM[item]
    if not args.out.endswith(suffixes):
        raise UserError(f"with --out-item {item}, --out must end in {' or '.join(suffixes)}")
    if item == "metrics":
        hook = {"type": "mmpretrain.DumpMetricsHook", "out_file_path": args.out}
        cfg.custom_hooks = [*(cfg.get("custom_hooks") or ()), hook]
        return
    evaluator: Any = cfg.get("test_evaluator")
    is_wrapped = isinstance(evaluator, dict) and "metrics" in evaluator
    owner, key = (evaluator, "metrics") if is_wrapped else (cfg, "test_evaluator")
    metrics = owner.get(key) or []
    writer = {"type": "DumpResults", "out_file_path": args.out}
    owner[key] = [metrics, writer] if isinstance(metrics, dict) else [*metrics, writer]
