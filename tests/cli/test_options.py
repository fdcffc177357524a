"""Flags become config keys, and the config keys in error messages become flags."""

import ast
import re

import pytest
from helpers import REPOSITORY, TINY_FLAGS, run_dakb

from dakb_cli.main import build_parser
from dakb_cli.options import get_config_options, list_overrides, replace_keys_by_flags


def parse_command(command):
    return build_parser().parse_args(command.split())


def list_dataset_keys(name, *splits):
    return {f"{split}_dataloader.dataset.{name}" for split in splits}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train", {}),
        ("test model --device cpu --full-precision", {"device": "cpu", "precision": "full"}),
        ("train --no-names", {"train_cfg.use_names": False}),
        ("train --class-prior training", {"train_cfg.class_prior": "training"}),
        ("train --class-prior a=0.9 b=0.1", {"train_cfg.class_prior": ["a=0.9", "b=0.1"]}),
        ("train --device cpu --cfg-options device=cuda a.b=2", {"device": "cuda", "a.b": 2}),
    ],
)
def test_flags_set_config_options(command, expected):
    assert get_config_options(parse_command(command)) == expected


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train --data-root images --device cpu --full-precision --verbose", set()),
        ("train --amp --cfg-options a.b=2", {"precision", "a.b"}),
        ("train --no-names --class-prior equal", {"train_cfg.use_names", "train_cfg.class_prior"}),
        ("train --image-size 64", list_dataset_keys("pipeline", "train", "val", "test")),
        ("train --no-flip", list_dataset_keys("pipeline", "train", "val", "test")),
        (
            "train --holdout 0.1",
            list_dataset_keys("holdout", "train", "val", "test")
            | list_dataset_keys("split", "train", "val"),
        ),
        ("test model --image-size 64", list_dataset_keys("pipeline", "test")),
        ("test model --label-column breed", list_dataset_keys("label_column", "test")),
    ],
)
def test_flags_count_as_overrides(command, expected):
    assert set(list_overrides(parse_command(command))) == expected


@pytest.mark.parametrize(
    ("command", "key", "expected"),
    [
        ("train", "work_dir", "--work-dir"),
        ("train", "options", "--cfg-options"),
        ("train", "max_epochs", "train_cfg.max_epochs or add --fine-tune EPOCHS"),
        ("train --amp", "precision", "--amp"),
        ("train --amp", "precision=mixed", "--amp"),
        ("train --no-names", "train_cfg.use_names", "--no-names"),
        ("train --class-prior equal", "train_cfg.class_prior", "--class-prior"),
        ("train --holdout 0.1", "train_dataloader.dataset.holdout", "--holdout"),
        ("test model --image-size 64", "test_dataloader.dataset.pipeline", "--image-size"),
        ("predict model images", "batch_size", "--batch-size"),
        # The user set these keys directly.
        ("train --cfg-options precision=mixed", "precision=mixed", "`precision=mixed`"),
        (
            "train --cfg-options train_cfg.use_names=0",
            "train_cfg.use_names",
            "`train_cfg.use_names`",
        ),
        # These commands lack the flag.
        ("train", "batch_size", "the batch size"),
        ("serve model", "batch_size", "the batch size"),
        ("compare study --data-root images", "max_epochs", "train_cfg.max_epochs"),
        ("compare study --data-root images", "launcher", "`launcher`"),
    ],
)
def test_message_key_is_replaced_by_a_flag_of_the_command(command, key, expected):
    assert (
        replace_keys_by_flags(f"set `{key}` now", parse_command(command)) == f"set {expected} now"
    )


def test_every_key_in_the_library_messages_has_a_replacement():
    keys = set()
    for path in (REPOSITORY / "dakb_mm").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                # A docstring has double backquotes, or a role such as :func: before single ones.
                keys.update(re.findall(r"(?<![`:])`[a-z_=.]+`(?!`)", node.value))
    assert "`work_dir`" in keys
    assert "`" not in replace_keys_by_flags(" ".join(keys), parse_command("train --amp"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["modle.head.gamma=-0.5"], "did you mean model.head.gamma?"),
        (["optim_wrapper.paramwise_cfg.custom_keys.nek.lr_mult=2"], "did you mean 'neck'?"),
        (
            ["train_cfg.max_epochs=2", "optim_wrapper.optimizer.lr=0.1"],
            "has no stage 2: raise train_cfg.max_epochs or add --fine-tune EPOCHS",
        ),
        (["--no-names"], "--no-names would change nothing"),
        (["--holdout", "0.3"], "--holdout would change nothing, since the data has a validation"),
        (["--amp", "--full-precision"], "contradicts"),
        (["model.head.num_classes=5"], "set model.head.num_classes=3"),
        (["model.neck.in_channels=512"], "set model.neck.in_channels=48"),
        (["model.head.in_channels=512"], "set model.head.in_channels=48"),
        (["val_dataloader.dataset.split=train"], "are training images too"),
        (
            ["val_dataloader.dataset.split=test", "default_hooks.checkpoint.save_best=auto"],
            "choose an epoch on the test split: set --holdout",
        ),
    ],
)
def test_invalid_option_prints_one_line_before_training(
    image_root, tmp_path, capsys, options, expected
):
    path_flags = ["--data-root", image_root, "--work-dir", tmp_path]
    assert run_dakb("train", "dakb_convnext_own", *path_flags, *TINY_FLAGS, *options) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line
    assert not list(tmp_path.glob("*.pth"))
