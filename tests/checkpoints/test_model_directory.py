"""Exported model directories, and the tools that load them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import huggingface_hub.constants
import pytest
import safetensors.torch
import timm
import torch
from helpers import (
    HOSTILE_CLASSES,
    build_closed_form_config,
    read_files,
    read_weights,
    run_dakb,
    write_images,
)
from mmpretrain import ImageClassificationInferencer, get_model, list_models
from PIL import Image

from dakb_mm import Predictor
from dakb_mm.apis import train
from dakb_mm.checkpoints import model_directory, read_checkpoint
from dakb_mm.utils.errors import UserError


@pytest.fixture(autouse=True)
def _enter_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def images(hostile_image_root):
    return sorted(map(str, hostile_image_root.glob("test/*/*.png")))


@pytest.fixture(scope="module")
def exported_model(closed_form_run, tmp_path_factory):
    """The export of ``closed_form_run``. A test that changes it must copy it first."""
    directory = tmp_path_factory.mktemp("export") / "model"
    assert run_dakb("export", closed_form_run, "--out", directory) == 0
    return directory


@pytest.fixture(scope="module")
def other_exported_model(tmp_path_factory):
    """The export of the same architecture, fitted on other images."""
    root = tmp_path_factory.mktemp("other")
    train(build_closed_form_config(write_images(root / "images", {"": 3}), root / "run"))
    assert run_dakb("export", root / "run", "--out", root / "model") == 0
    return root / "model"


@pytest.mark.parametrize("run", ["dakb_run", "pyramid_run", "closed_form_run"])
def test_export_matches_work_dir_predictions_and_contains_no_path(run, images, request, capsys):
    work_dir = request.getfixturevalue(run)
    assert run_dakb("export", work_dir, "--out", "model/") == 0
    assert Predictor("model").predict(images) == Predictor(work_dir).predict(images)
    for path, content in read_files("model").items():
        assert str(work_dir.parent).encode() not in content, path
    card = Path("model/README.md").read_text(encoding="utf-8")
    assert "95% interval" in card and "images of 3 classes" in card
    assert r"\<img" in card and " <img" not in card
    capsys.readouterr()
    assert run_dakb("info", "model") == 0
    assert HOSTILE_CLASSES[1] in capsys.readouterr().out


def test_file_names_and_stored_keys_are_pinned(exported_model):
    shutil.copytree(exported_model, "model")
    names = {"README.md", "config.json", "model.safetensors", "photos.json", "trust.safetensors"}
    assert {path.name for path in Path("model").glob("[!.]*")} == names
    config = json.loads(Path("model/config.json").read_text())
    assert (config["library_name"], config["format"]) == ("dakb_mm", 2)
    assert set(config) == {
        *("library_name", "format", "model", "recipe", "classes", "class_values", "class_sizes"),
        *("calibration", "scores", "progress", "checksums", "head_checksum"),
    }
    detector_keys = ("signs", "centre", "codes", "steps", "means", "deviations", "threshold")
    assert set(safetensors.torch.load_file("model/trust.safetensors")) == {
        *("penalty", "scale", "labels", "groups", "repeats", "top_classes", "top_logits"),
        *("own_logits", "log_sum_exp", "is_scored", "is_typical", "is_confirmed", "log_prior"),
        *("hopeful_classes", "cautious_classes", "cautious_margins", "name_weight"),
        *(f"gallery.{name}" for name in detector_keys),
    }
    path, label, group, identity = json.loads(Path("model/photos.json").read_text())["trained"][0]
    file_digest, perceptual_hash, pixel_digest, srgb_perceptual_hash = identity
    assert len(file_digest) == len(pixel_digest) == 16
    assert not any((path, label, group, perceptual_hash, srgb_perceptual_hash))


def test_export_recognizes_its_training_images(closed_form_run, exported_model, capsys):
    root = read_checkpoint(closed_form_run).record.metadata.images.root
    shutil.copytree(exported_model, "model")
    for command in (["test"], ["report", "--out", "report.html"]):
        assert run_dakb(*command, "model", "--data-root", root) == 1
        assert "was trained on every image" in capsys.readouterr().err
    assert train(build_closed_form_config(root, "run", {"load_from": "model"})).scores == []


@pytest.mark.parametrize("name", ["trust.safetensors", "model.safetensors", "photos.json"])
def test_file_from_another_model_is_rejected(exported_model, other_exported_model, name):
    shutil.copytree(exported_model, "model")
    shutil.copy(other_exported_model / name, "model")
    with pytest.raises(UserError, match=f"{name} is damaged or is another model's"):
        Predictor("model")


def test_every_command_accepts_model_directory(exported_model, hostile_image_root, images, capsys):
    shutil.copytree(exported_model, "model")
    assert run_dakb("test", "model") == 0
    assert "each left out" in capsys.readouterr().out
    assert run_dakb("test", "model", "--data-root", hostile_image_root) == 0
    assert "on 6 held-out images (test)" in capsys.readouterr().out
    assert run_dakb("report", "model", "--out", "report.html") == 0
    assert run_dakb("explain", "model", images[0], "--out", "explanations") == 0
    assert run_dakb("export", "model", "--out", "reexported") == 0
    assert Path("reexported/config.json").read_text() == Path("model/config.json").read_text()
    train(build_closed_form_config(hostile_image_root, "run", {"load_from": "model"}))
    name = "backbone.net.model.cls_token"
    assert torch.equal(read_weights("run")[name], read_weights("model")[name])


def test_export_overwrites_only_an_earlier_export(dakb_run, closed_form_run, capsys):
    Path("occupied").mkdir()
    Path("occupied/README.md").write_text("The user's file.")
    assert run_dakb("export", closed_form_run, "--out", "occupied") == 1
    assert list(Path("occupied").iterdir()) == [Path("occupied/README.md")]
    for run in (closed_form_run, dakb_run):
        assert run_dakb("export", run, "--out", "model") == 0
    assert Predictor("model").cross_validation is None
    assert not Path("model/trust.safetensors").exists()
    assert run_dakb("test", "model") == 1
    assert "give --data-root" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:99], "damaged"),
        (lambda text: text.replace('"format": 2', '"format": 3'), "newer"),
        (lambda text: text.replace('"classes": [', '"classes": ["auk",'), "names 4 classes"),
        (lambda text: text.replace('"=1+1"', json.dumps(HOSTILE_CLASSES[0])), "named twice"),
        (lambda text: text.replace('"temperature": 1.0', '"temperature": 0'), "temperature is 0"),
        (lambda text: text.replace("AttentionWeighting", "os.system"), "--import MODULE"),
        (lambda _: "{}", "another library"),
    ],
)
def test_invalid_config_raises_user_error(exported_model, edit, message):
    shutil.copytree(exported_model, "model")
    config_path = Path("model/config.json")
    config_path.write_text(edit(config_path.read_text()))
    with pytest.raises(UserError, match=message):
        Predictor("model")


def test_hub_id_is_read_from_cache(closed_form_run, images, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--birders--finches"
    commit = "a" * 40
    assert run_dakb("export", closed_form_run, "--out", repository / "snapshots" / commit) == 0
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    expected = Predictor(closed_form_run).predict(images)
    for name in ("birders/finches", f"hf-hub:birders/finches@{commit}"):
        assert Predictor(name).predict(images) == expected
    with pytest.raises(UserError, match="not a local path"):
        Predictor("birders/gulls")


@pytest.mark.parametrize("name", ["work_dirs/typo", "runs/typo", "other/epoch_3.pth", "a/b/c"])
def test_mistyped_path_is_not_sent_to_hub(name, monkeypatch):
    Path("runs").mkdir()
    monkeypatch.setattr(model_directory, "snapshot_download", None)
    with pytest.raises(FileNotFoundError):
        Predictor(name)


def test_mmpretrain_inferencer_matches_predictor(dakb_run, images):
    shutil.copytree(dakb_run, "run")
    checkpoint = read_checkpoint("run")
    evaluation = checkpoint.record.evaluation
    evaluation = replace(evaluation, calibration=replace(evaluation.calibration, temperature=0.4))
    checkpoint.record = replace(checkpoint.record, evaluation=evaluation)
    checkpoint.write()
    Image.open(images[0]).resize((300, 200)).convert("LA").save("large.png")
    inferencer = ImageClassificationInferencer("run/config.py", pretrained=checkpoint.path)
    for image in (images[0], "large.png"):
        (result,) = inferencer(image)
        (expected,) = Predictor("run").predict(image)
        assert result["pred_class"] == expected.label
        assert result["pred_score"] == pytest.approx(expected.top[expected.label], abs=1e-5)


def test_mmpretrain_finds_shipped_configs_by_name(closed_form_run):
    assert "dakb_vgg16_cub" in list_models("*dakb*")
    model = get_model("dakb_demo")
    assert model(torch.zeros(1, 3, 64, 64)).shape == (1, 8)
    assert get_model("dakb_best_own", pretrained=str(closed_form_run)).head.num_classes == 3


def test_timm_loads_exported_weights(image_root):
    options = {"model.backbone.model_name": "vit_small_patch14_reg4_dinov2"}
    options["model.backbone.out_indices"] = 0
    train(build_closed_form_config(image_root, "run", options))
    assert run_dakb("export", "run", "--out", "model") == 0
    kwargs = {"num_classes": 3, "out_indices": 0, "head": {"reduced_channels": 8}}
    model = timm.create_model(
        "dakb_dinov2_small", checkpoint_path="model/model.safetensors", **kwargs
    )
    images = torch.randn(2, 3, 42, 42)
    expected = Predictor("run", precision="full").network(images)
    torch.testing.assert_close(model.eval()(images), expected)
