"""The commands train, test, data and benchmark, from end to end."""

import json
import runpy
import shutil
import sys

import pytest
from helpers import (
    REPOSITORY,
    TINY,
    TINY_DEFAULT,
    TINY_FLAGS,
    TINY_VIT,
    run_python,
    write_image,
    write_images,
)
from PIL import Image

from dakb_cli import main
from dakb_mm.apis import load_config
from dakb_mm.apps.benchmark import image_tables


@pytest.fixture(autouse=True)
def _use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_train_and_test_share_the_holdout_of_a_directory(tmp_path, capsys):
    write_images(tmp_path / "my birds", {"": 5}, classes=("海鸥", "é {x} 'b'"))
    assert main(["train", "dakb_convnext_own", "--data-root", "my birds", *TINY_FLAGS]) == 0
    accuracy_line = capsys.readouterr().out.splitlines()[-4]
    assert "on 2 held-out images (val)" in accuracy_line

    record = json.loads((tmp_path / "work_dirs/my birds/split.json").read_text(encoding="utf-8"))
    assert len({*record["train"], *record["val"]}) == 10
    assert {path.partition("/")[0] for path in record["val"]} == {"海鸥", "é {x} 'b'"}

    assert main(["test", "work_dirs/my birds/config.py", "work_dirs/my birds"]) == 0
    assert capsys.readouterr().out.splitlines()[-1] == accuracy_line


def list_closed_form_arguments(image_root):
    options = [f"{key}={value}" for key, value in TINY_VIT.items()]
    flags = ["--data-root", str(image_root), "--work-dir", "run", "--image-size", "32"]
    return ["dakb_dinov2_own", *flags, "--cfg-options", *options]


@pytest.mark.parametrize("flags", [[], ["--verbose"]], ids=str)
def test_closed_form_fit_builds_no_runner_at_any_verbosity(image_root, tmp_path, flags):
    assert main(["train", *list_closed_form_arguments(image_root), *flags]) == 0
    assert (tmp_path / "run/model.safetensors").is_file()
    assert not list(tmp_path.glob("run/*.pth"))


def test_train_script_always_builds_a_runner(image_root, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", *list_closed_form_arguments(image_root)])
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_path(REPOSITORY / "tools/train.py", run_name="__main__")
    assert exit_info.value.code == 0
    assert list(tmp_path.glob("run/*.pth"))


def test_demo_learns_in_a_few_epochs(capsys):
    assert main(["train", "dakb_demo", "--cfg-options", "train_cfg.max_epochs=8"]) == 0
    # Chance is 12.5.
    assert float(capsys.readouterr().out.rpartition("top-1 ")[2].split()[0]) > 40


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["dakb_vgg16_cub"], "`dakb data download cub` (Wah et al. 2011; for non-commercial"),
        (["dakb_vgg16_aircraft"], "`dakb data download aircraft`"),
        (["dakb_vgg16_cars"], "its site is gone"),
        (["--data-root", "absent"], "absent does not exist"),
        (["dakb_vgg61_cub"], "one of"),
        ([], "give --data-root"),
    ],
)
def test_user_error_prints_one_line_and_creates_no_work_dir(arguments, expected, capsys, tmp_path):
    assert main(["train", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line
    assert not any(tmp_path.iterdir())


def test_all_unreadable_images_are_named_before_training(tmp_path, capsys):
    root = write_images(tmp_path / "images", {"": 3})
    (root / "gull" / "empty.jpg").touch()
    (root / "wren" / "page.png").write_text("<html>")
    assert main(["train", "--data-root", "images"]) == 1
    error = capsys.readouterr().err
    assert "empty.jpg" in error
    assert "page.png" in error
    assert not (tmp_path / "work_dirs").exists()


def test_data_check_counts_and_finds_leaks(tmp_path, capsys):
    root = write_images(tmp_path / "images", {"train": 3, "test": 1})
    assert main(["data", "check", "images"]) == 0
    assert ["3", "1", "gull"] in map(str.split, capsys.readouterr().out.splitlines())

    shutil.copy(root / "train/gull/2.png", root / "test/gull/copy.png")
    write_image(root / "test/wren/strip.png", size=(600, 2))
    assert main(["data", "check", "images"]) == 1
    report = capsys.readouterr().out
    assert "images/train/gull/2.png = images/test/gull/copy.png" in report
    assert "strip.png: 600 x 2 is thinner" in report


def test_benchmark_prints_every_table(capsys, monkeypatch):
    def load_tiny_config(name, image_size=32):
        options = TINY_DEFAULT if name == "dakb_best_cub" else TINY
        return load_config(name, image_size=image_size, options=options)

    monkeypatch.setattr(image_tables, "load_config", load_tiny_config)
    sizes = ["--batch-size", "1", "--channels", "8", "--image-size", "64", "--repeats", "1"]
    assert main(["benchmark", *sizes]) == 0
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()]
    timed = [row for row in rows if row[0] in ("eigh", "iterative", "average pooling", "DAKB")]
    assert len(timed) == 6
    assert all(float(row[1]) > 0 for row in timed)
    assert ["2", "8", "16"] in [row[:3] for row in rows]


def test_200_megapixel_jpeg_opens_without_a_warning(dakb_run, tmp_path):
    """It needs a new process, since Pillow's pixel limit is process-wide."""
    Image.new("L", (16320, 12240), 128).save(tmp_path / "large.jpg")
    result = run_python("-m", "dakb_cli", "predict", dakb_run, "large.jpg", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("large.jpg")
    assert "Warning" not in result.stderr


def test_help_does_not_import_torch(tmp_path):
    result = run_python("-X", "importtime", "-m", "dakb_cli", "train", "--help", cwd=tmp_path)
    assert "--data-root" in result.stdout
    assert "torch" not in result.stderr
