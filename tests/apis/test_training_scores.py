"""A score names the images that it was measured on, and describes the stored weights."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import TINY_FLAGS, add_png_comment, build_tiny_config, run_dakb, write_images
from PIL import Image

from dakb_mm import Predictor
from dakb_mm.apis import load_config, train
from dakb_mm.checkpoints import read_checkpoint
from dakb_mm.evaluation.functional import calibration
from dakb_mm.evaluation.functional.calibration import (
    calibrate_temperature,
    describe_calibration,
    fit_temperature,
)
from dakb_mm.evaluation.functional.score import TOP_1
from dakb_mm.images import inspect_images

ONE_EPOCH = {"train_cfg.max_epochs": 1}


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert_to_jpeg(path):
    Image.open(path).save(path.with_suffix(".jpg"), quality=90)
    path.unlink()


def upscale_image(path):
    Image.open(path).resize((80, 72)).save(path)


def test_duplicates_of_training_images_are_not_scored(capsys):
    write_images(Path("images"), {"": 5})
    train(build_tiny_config("images", "run", ONE_EPOCH))
    for change in (add_png_comment, convert_to_jpeg, upscale_image):
        for path in list(shutil.copytree("images", Path(change.__name__)).glob("*/*.png")):
            change(path)
        assert run_dakb("test", "run", "--data-root", change.__name__) == 0
        assert "on 3 held-out images (val)" in capsys.readouterr().out.splitlines()[-1]
    write_images(Path("images"), {"": 7})
    assert run_dakb("test", "run") == 0
    assert "on 9 held-out images (new)" in capsys.readouterr().out


def test_training_images_of_initial_weights_are_inherited_and_not_scored():
    write_images(Path("images"), {"": 6})
    train(build_tiny_config("images", "first", ONE_EPOCH))
    cfg = build_tiny_config("images", "second", {**ONE_EPOCH, "load_from": "first"})
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.dataset.holdout_seed = 5
    score = train(cfg).scores[0]
    assert (score.image_count, score.training_overlap) == (3, 0)
    seen = set(inspect_images(read_checkpoint("first").record.metadata.images.train))
    images = read_checkpoint("second").record.metadata.images
    assert not seen & set(inspect_images(images.val))
    assert set(inspect_images(images.inherited)) == seen


def test_stock_dataset_score_reports_training_overlap(image_root):
    cfg = load_config("avgpool_resnet50_cub", work_dir="run", image_size=32)
    tiny = build_tiny_config(image_root, "run")
    data = {"type": "CustomDataset", "pipeline": tiny.test_dataloader.dataset.pipeline}
    cfg.model = {**cfg.model, "backbone": tiny.model.backbone}
    cfg.model.head.num_classes = 3
    cfg.train_dataloader.dataset = {**data, "data_root": str(image_root / "train")}
    cfg.val_dataloader.dataset = {
        **data,
        "data_root": shutil.copytree(image_root / "train", "copy"),
    }
    cfg.default_hooks = {}
    cfg.train_cfg = {"by_epoch": True, "max_epochs": 1}
    cfg.val_evaluator = {"type": "Accuracy"}
    (score,) = train(cfg).scores
    assert "on 12 training images" in score.format_line() and "held-out" not in score.format_line()


def test_command_prints_each_score_with_its_split(image_root, capsys):
    assert run_dakb("train", "dakb_convnext_own", "--data-root", image_root, *TINY_FLAGS) == 0
    calibration_line, val_line, test_line = capsys.readouterr().out.splitlines()[-6:-3]
    assert "uncalibrated: 6 validation images are too few" in calibration_line
    assert "on 6 held-out images (val): top-1" in val_line
    assert "on 9 held-out images (test): top-1" in test_line
    assert "95% interval" in test_line


def test_best_epoch_becomes_active_model(image_root):
    options = {"default_hooks.checkpoint.save_best": "auto", "train_cfg.val_interval": 1}
    result = train(build_tiny_config(image_root, "run", options))
    model = Predictor("run")
    assert result.checkpoint == str(model.path.absolute()) and model.path.name.startswith("best_")
    assert result.scores[0].metrics[TOP_1] == max(model.record.state.top1_by_epoch.values())
    assert model.record.state.warnings == []
    assert train(build_tiny_config(image_root, "run", options), resume=True).checkpoint.endswith(
        model.path.name
    )


def test_temperature_is_fitted_to_stored_ema_weights(monkeypatch):
    monkeypatch.setattr(calibration, "_MIN_LIKELIHOOD_RATIO", -1)
    monkeypatch.setattr(calibration, "_find_rejection_reason", lambda _: None)
    root = write_images(Path("images"), {"train": 4, "val": 12})
    ema = {"type": "EMAHook", "momentum": 0.05, "evaluate_on_origin": True}
    options = {"custom_hooks": [ema], "train_cfg.stage1_epochs": 10, "train_cfg.max_epochs": 10}
    train(build_tiny_config(root, "run", {**options, "default_hooks.checkpoint.interval": 10}))
    model = Predictor("run", precision="full")
    held_out = model.record.metadata.images.val
    paths = [image.path for image in held_out]
    labels = [model.classes.index(image.label) for image in held_out]
    logits = model.compute_logits(paths)
    temperature = model.record.evaluation.temperature
    assert temperature == pytest.approx(fit_temperature(logits, torch.tensor(labels)), 1e-3)
    expected = float((logits[0] / temperature).softmax(0).max())
    assert max(model.predict(paths[0])[0].top.values()) == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    ("count", "factor", "expected"),
    [
        (400, 0.25, "are calibrated"),
        (16, 0.25, "too few"),
        (400, 1, "uncalibrated"),
        (400, -1, "at its bound"),
    ],
)
def test_temperature_is_kept_only_if_significant(count, factor, expected):
    logits = 2 * torch.randn(count, 5)
    result = calibrate_temperature(
        factor * logits, torch.multinomial(logits.softmax(1), 1).squeeze(1)
    )
    assert expected in describe_calibration(result)
    assert (result.temperature != 1) == (expected == "are calibrated")
