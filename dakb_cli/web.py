"""``dakb label`` and ``dakb serve``."""

import argparse
import shlex
import socket
import sys
import threading
import webbrowser
from contextlib import closing
from pathlib import Path
from typing import Any

from .inference import load_predictor
from .options import (
    DEFAULT_CONFIG,
    Subparsers,
    add_config_options,
    add_device_options,
    add_label_column,
    add_model_argument,
    format_flag,
    get_config_options,
)
from .output import print_lines


def add_commands(commands: Subparsers) -> None:
    """Add ``label`` and ``serve`` to the subparsers ``commands``."""
    parser = commands.add_parser("label", help="label images on a web page, by active learning")
    parser.add_argument("root", metavar="DIR", help="images with some labels or none")
    parser.add_argument(
        "--take", metavar="FILE", help="import the labels of a reviewed table, and exit"
    )
    add_label_column(parser)
    parser.add_argument(
        "--config", help=f"the model that suggests labels (default: {DEFAULT_CONFIG})"
    )
    parser.add_argument("--work-dir", metavar="DIR", help="default: work_dirs/<name>, as for train")
    parser.add_argument(
        "--accept",
        type=_parse_precision,
        default=0.98,
        metavar="PRECISION",
        help="count the images that could be accepted at this precision (default: 0.98)",
    )
    add_config_options(parser)
    add_device_options(parser)
    _add_server_options(parser, 8765)
    parser.set_defaults(command=_run_label)

    parser = commands.add_parser("serve", help="predict on a web page, or by POST /predict")
    add_model_argument(parser)
    add_device_options(parser)
    _add_server_options(parser, 8766)
    parser.set_defaults(command=_run_serve)


def _add_server_options(parser: argparse.ArgumentParser, port: int) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="default: this machine only")
    parser.add_argument(
        "--port", type=int, default=port, help=f"default: {port}; 0 selects a free port"
    )
    parser.add_argument("--no-browser", action="store_true", help="only print the address")


def _parse_precision(text: str) -> float:
    if not 0.5 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"give a fraction from 0.5 to under 1, not {text}")
    return float(text)


def _run_label(args: argparse.Namespace) -> int:
    root = Path(args.root).expanduser()
    if args.take:
        from dakb_mm.datasets.custom.label_import import import_labels

        lines = import_labels(Path(args.take).expanduser(), root, args.label_column)
        print_lines(lines)
        return 0

    with _open_listener(args, "dakb label") as listener:
        from dakb_mm.apis import load_config
        from dakb_mm.apis.estimator import PhotoClassifier
        from dakb_mm.apps.label.app import create_label_app
        from dakb_mm.apps.label.query_strategy import QueryStrategy
        from dakb_mm.apps.label.session import LabelSession

        session = LabelSession(root, args.label_column)
        config = args.config or DEFAULT_CONFIG
        counts = (
            f"{len(session.get_labelled_samples())} of {len(session.samples)} images have a label"
        )
        print_lines([f"Read {root} as {session.table.layout}: {counts}."])
        if not session.table.unlabelled:
            print("If the directory names are not the classes, add --label-column none.")
        print_lines([f"Labels are saved in {session.store.path}."])
        sys.stdout.flush()
        work_dir = load_config(config, data_root=root, work_dir=args.work_dir).work_dir
        estimator = PhotoClassifier(
            config, get_config_options(args), image_size=args.image_size, work_dir=work_dir
        )
        with closing(QueryStrategy(session, estimator, args.accept)) as strategy:
            app = create_label_app(session, strategy, args.host, _format_train_command(args))
            _serve_until_interrupted(app, listener, args)
    print_lines(["", f"Next: {_format_train_command(args)}"])
    return 0


def _format_train_command(args: argparse.Namespace) -> str:
    """Return the ``dakb train`` command that uses these labels and this feature cache."""
    argv = ["dakb", "train"]
    if args.config:
        argv.append(args.config)
    argv += ["--data-root", args.root]
    for name in ("label_column", "work_dir", "image_size", "device"):
        value = vars(args)[name]
        if value:
            argv += [format_flag(name), str(value)]
    if args.full_precision:
        argv.append("--full-precision")
    if args.cfg_options:
        argv += ["--cfg-options", *(f"{key}={value}" for key, value in args.cfg_options.items())]
    return shlex.join(argv)


def _run_serve(args: argparse.Namespace) -> int:
    with _open_listener(args, "dakb serve") as listener:
        from dakb_mm.apps.serve.app import create_serve_app

        _serve_until_interrupted(create_serve_app(load_predictor(args), args.host), listener, args)
    return 0


def _open_listener(args: argparse.Namespace, command: str) -> socket.socket:
    from dakb_mm.utils.extras import require_extra

    require_extra("page", command)
    from dakb_mm.apps.web.server import open_listener

    return open_listener(args.host, args.port)


def _serve_until_interrupted(app: Any, listener: socket.socket, args: argparse.Namespace) -> None:
    from dakb_mm.apps.web.server import create_server, is_loopback

    server = create_server(app, listener)
    host = "localhost" if args.host in ("", "0.0.0.0", "::") else args.host
    if ":" in host:
        host = f"[{host}]"
    url = f"http://{host}:{listener.getsockname()[1]}/"
    if not is_loopback(args.host):
        print("There is no password: anyone who reaches this port can use it.", file=sys.stderr)
    print(f"Open {url} in a browser. Ctrl+C stops the server.", flush=True)
    if not args.no_browser:
        # Some browsers do not return until they are closed.
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
    server.run()
