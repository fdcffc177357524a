"""``train`` and ``test`` have the flags of MMPretrain's scripts, with the same meaning."""

import argparse
import os
import runpy
from pathlib import Path

import mmengine
import mmpretrain
import pytest
import torch
from helpers import CLASSES, TINY_FLAGS, run_dakb, write_image
from PIL import Image, ImageOps

from dakb_cli import mm_flags
from dakb_cli.main import build_parser
from dakb_mm import Predictor
from dakb_mm.apis import load_config
from dakb_mm.checkpoints import read_checkpoint

TOOLS = Path(mmpretrain.__file__).parent / ".mim" / "tools"


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def describe_flags(parser):
    return {
        flag: (action.nargs, set(action.choices or ()))
        for action in parser._actions
        for flag in action.option_strings
    }


@pytest.mark.parametrize("command", ["train", "test"])
def test_parser_has_every_upstream_flag(command, monkeypatch):
    def record_parser(parser):
        expected.update(describe_flags(parser))
        return argparse.Namespace()

    expected = {}
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", record_parser)
    runpy.run_path(str(TOOLS / f"{command}.py"))["parse_args"]()
    actual = describe_flags(build_parser()._actions[-1].choices[command])
    assert "--local_rank" in expected
    assert {flag: actual.get(flag) for flag in expected} == expected


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        ("train c --no-validate --auto-scale-lr", ["val_cfg", "val_dataloader", "auto_scale_lr"]),
        (
            "train c --no-pin-memory --no-persistent-workers",
            ["train_dataloader.pin_memory", "val_dataloader.persistent_workers"],
        ),
        ("test c m --amp --no-pin-memory", ["test_cfg", "test_dataloader.pin_memory"]),
        ("test c m --show --interval 3 --wait-time 0.5", ["default_hooks"]),
        ("test c m --show-dir images", ["default_hooks"]),
    ],
)
def test_flags_set_the_same_values_as_upstream(command, keys, monkeypatch):
    arguments = [*command.split(), "--local-rank=1"]
    monkeypatch.setattr(os, "environ", {})
    actual = load_config("dakb_demo")
    mm_flags.apply_flags(actual, build_parser().parse_args(arguments))
    assert os.environ["LOCAL_RANK"] == "1"
    monkeypatch.setattr("sys.argv", arguments)
    script = runpy.run_path(str(TOOLS / f"{arguments[0]}.py"))
    expected = script["merge_args"](load_config("dakb_demo"), script["parse_args"]())
    for key in keys:
        section, _, name = key.partition(".")
        values = [cfg[section][name] if name else cfg[section] for cfg in (actual, expected)]
        assert values[0] == values[1], key


def test_training_without_validation_scales_the_learning_rate(image_root):
    flags = ["--no-validate", "--auto-scale-lr", "--resume", "auto", "--work-dir", "run"]
    flags += ["--data-root", image_root, *TINY_FLAGS]
    assert run_dakb("train", "dakb_convnext_own", *flags) == 0
    checkpoint = read_checkpoint("run")
    assert not checkpoint.record.state.top1_by_epoch
    assert checkpoint.content["optimizer"]["param_groups"][0]["lr"] == pytest.approx(1e-3 * 4 / 20)


def test_tta_averages_flips_at_the_stored_image_size(stopped_run):
    for tint, name in enumerate(CLASSES):  # The centre crop of a square image commutes with a flip.
        write_image(Path("images/test", name, "new.png"), tint, size=(32, 32))
    # The config's pipeline is for 224 px, and the model was trained at 32 px.
    flags = ["--data-root", "images", "--tta", "--out", "out/pred.pkl", *TINY_FLAGS[2:]]
    flags = [flag for flag in flags if not str(flag).startswith("train_")]
    assert run_dakb("test", "dakb_convnext_own", stopped_run, *flags) == 0
    predictions = mmengine.load("out/pred.pkl")
    paths = [prediction["img_path"] for prediction in predictions]
    predictor = Predictor(stopped_run, precision="full")
    original = predictor.compute_logits(paths)
    mirrored = predictor.compute_logits([ImageOps.mirror(Image.open(path)) for path in paths])
    actual = torch.stack([prediction["pred_score"] for prediction in predictions])
    torch.testing.assert_close(actual, (original.softmax(1) + mirrored.softmax(1)) / 2)


def test_metrics_and_images_are_written_in_mixed_precision(stopped_run):
    flags = ["--out", "metrics.json", "--out-item", "metrics", "--amp", "--work-dir", "logs"]
    flags += ["--show-dir", "images", "--interval", 5, "--cfg-options", "precision=auto"]
    assert run_dakb("test", stopped_run / "config.py", stopped_run, *flags) == 0
    assert mmengine.load("metrics.json").keys() == {"accuracy/top1", "accuracy/mean_per_class"}
    assert len(list(Path("images").iterdir())) == 2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("dakb_demo model --out-item pred", "needs --out"),
        ("dakb_demo model --out pred.json", "must end in .pkl"),
        ("model --tta", "give a config before the model"),
    ],
)
def test_invalid_flags_print_one_line(arguments, expected, capsys):
    assert run_dakb("test", *arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line
