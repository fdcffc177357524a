"""Testing and resuming follow the checkpoint. test_policy.py has every rule."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    TINY_FLAGS,
    add_png_comment,
    build_tiny_config,
    find_changed_weights,
    read_files,
    read_weights,
    run_dakb,
    write_images,
)

from dakb_mm.apis import train
from dakb_mm.checkpoints import read_checkpoint
from dakb_mm.utils.errors import UserError

FLAGS_WITHOUT_IMAGE_SIZE = TINY_FLAGS[2:]


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_testing_uses_stored_image_size_and_refuses_overrides(stopped_run, image_root, capsys):
    assert run_dakb("test", stopped_run) == 0
    expected_line = capsys.readouterr().out.splitlines()[-1]
    command = ["test", "dakb_convnext_own", stopped_run, "--data-root", image_root]
    assert run_dakb(*command, *FLAGS_WITHOUT_IMAGE_SIZE) == 0
    log = capsys.readouterr().out
    assert log.splitlines()[-1] == expected_line
    assert "pipeline.1.scale=32, in place of the config's 224" in log

    for contradiction, message in (
        (["--image-size", 64], "--image-size contradicts"),
        (["model.data_preprocessor.mean=[0,0,0]"], "data_preprocessor.mean was"),
        (["train_cfg.max_epochs=9"], "changes no test"),
    ):
        assert run_dakb(*command, *FLAGS_WITHOUT_IMAGE_SIZE, *contradiction) == 1
        assert message in capsys.readouterr().err
    assert run_dakb("test", stopped_run, "--image-size", 64) == 1


def test_resuming_restores_omitted_image_size(stopped_run, image_root, capsys):
    for name in ("omitted", "explicit"):
        shutil.copytree(stopped_run, name)
    resume = ["train", "dakb_convnext_own", "--data-root", image_root, "--resume", "--work-dir"]
    assert (
        run_dakb(*resume, "explicit", *TINY_FLAGS)
        == run_dakb(*resume, "omitted", *FLAGS_WITHOUT_IMAGE_SIZE)
        == 0
    )
    assert not find_changed_weights(read_weights("explicit"), read_weights("omitted"))
    result = capsys.readouterr().out.splitlines()[-4:]
    before = read_files("omitted")
    assert run_dakb(*resume, "omitted", *FLAGS_WITHOUT_IMAGE_SIZE) == 0
    assert capsys.readouterr().out.splitlines()[-4:] == result
    assert read_files("omitted") == before


def test_resuming_applies_changed_learning_rate(stopped_run, image_root):
    shutil.copytree(stopped_run, "run")
    train(build_tiny_config(image_root, "run", {"optim_wrapper.optimizer.lr": 0.05}), resume=True)
    assert read_checkpoint("run").content["optimizer"]["param_groups"][0]["lr"] == 0.05


def test_refused_resume_leaves_work_dir_unchanged(stopped_run, image_root):
    before = read_files(shutil.copytree(stopped_run, "run"))
    with pytest.raises(UserError, match=r"randomness\.seed was 0"):
        train(build_tiny_config(image_root, "run", {"randomness.seed": 5}), resume=True)
    assert read_files("run") == before


def swap_two_classes(root):
    for old, new in (("gull", "x"), ("wren", "gull"), ("x", "wren")):
        (root / "train" / old).rename(root / "train" / new)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (swap_two_classes, "have changed class"),
        (
            lambda root: write_images(root, {"train": 2}, ["rook"]),
            "'rook' is new.*without `resume`",
        ),
        (lambda root: write_images(root, {"train": 5}), "training images have changed"),
        (lambda root: [add_png_comment(path) for path in root.rglob("*.png")], None),
    ],
)
def test_resuming_requires_same_images_and_labels(stopped_run, image_root, change, message):
    change(shutil.copytree(image_root, Path("moved")))
    cfg = build_tiny_config("moved", shutil.copytree(stopped_run, "run"))
    if message:
        with pytest.raises(UserError, match=message):
            train(cfg, resume=True)
    else:
        assert train(cfg, resume=True).checkpoint.endswith("epoch_4.pth")


def test_non_finite_logits_are_reported_as_divergence(stopped_run, image_root, capsys):
    checkpoint = read_checkpoint(shutil.copy(stopped_run / "epoch_3.pth", "nan.pth"))
    checkpoint.content["state_dict"]["head.fc.bias"].fill_(torch.nan)
    checkpoint.write()
    assert run_dakb("predict", "nan.pth", image_root / "val", "--out", "p.json") == 1
    assert "has diverged" in capsys.readouterr().err
    assert Path("p.json").read_text().count("has diverged") == len(list(image_root.glob("val/*/*")))
