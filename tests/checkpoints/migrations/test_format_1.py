"""The files that commit 7953293 stored; see fixtures/write_format_1.py."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import timm
import torch
from helpers import REPOSITORY, add_png_comment, run_dakb
from mmengine.config import Config
from mmengine.runner import Runner
from mmpretrain.registry import MODELS

from dakb_mm import Predictor
from dakb_mm.checkpoints import read_checkpoint
from dakb_mm.models import KernelBilinearHead, RefinementClassifier

ARCHIVE = zipfile.ZipFile(REPOSITORY / "tests/fixtures/format_1.zip")
EXPECTED = json.loads(ARCHIVE.read("outputs.json"))
INTERRUPTED_RUNS = [name for name in EXPECTED if "_in_stage_" in name]


@pytest.fixture(autouse=True)
def _extract_archive(tmp_path, monkeypatch):
    ARCHIVE.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    for path in tmp_path.glob("*/split.json"):
        path.write_text(json.dumps({**json.loads(path.read_text()), "root": "/moved/photos"}))


class HeadWithNewDefaults(KernelBilinearHead):
    def __init__(self, num_classes, in_channels, kernel="rbf", theta=3.0, **kwargs):
        super().__init__(num_classes, in_channels, kernel=kernel, theta=theta, **kwargs)


class ClassifierWithNewDefaults(RefinementClassifier):
    def __init__(self, backbone, head, refine=False, **kwargs):
        super().__init__(backbone=backbone, head=head, refine=refine, **kwargs)


@pytest.fixture
def _change_defaults(monkeypatch):
    """Change the modules' defaults and input statistics, as a later release or timm might."""
    monkeypatch.setitem(MODELS.module_dict, "KernelBilinearHead", HeadWithNewDefaults)
    monkeypatch.setitem(MODELS.module_dict, "RefinementClassifier", ClassifierWithNewDefaults)
    for name in ("test_resnet", "test_vit", "test_convnext"):
        pretrained_config = timm.models._registry._model_pretrained_cfgs[name]
        monkeypatch.setattr(pretrained_config, "mean", (0.0, 0.9, 0.1))


def list_query_images():
    return sorted(Path("photos").glob("*/00[01].png"))


@pytest.mark.usefixtures("_change_defaults")
@pytest.mark.parametrize("name", EXPECTED)
def test_model_reproduces_predictions(name):
    expected = EXPECTED[name]["stored"]
    predictions = Predictor(name).predict(list_query_images())
    for prediction, probabilities in zip(predictions, expected["top"], strict=True):
        assert prediction.top == pytest.approx(probabilities, abs=0.02)
    logits = Predictor(name, precision="full").compute_logits(list_query_images())
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), atol=1e-3, rtol=0)


@pytest.mark.usefixtures("_change_defaults")
@pytest.mark.parametrize("name", INTERRUPTED_RUNS)
def test_resumed_run_reproduces_logits(name):
    assert run_dakb("train", f"{name}/config.py", "--resume", "--full-precision") == 0
    model = Predictor(name, precision="full")
    assert (model.path.name, model.record.state.is_finished) == ("epoch_6.pth", True)
    expected = torch.tensor(EXPECTED[name]["resumed"]["logits"])
    torch.testing.assert_close(
        model.compute_logits(list_query_images()), expected, atol=5e-3, rtol=0
    )


@pytest.mark.usefixtures("_change_defaults")
def test_copied_run_resumes_in_its_own_directory_through_runner_from_cfg():
    shutil.copytree("one_cycle_in_stage_2", "copy")
    cfg = Config.fromfile("copy/config.py")
    cfg.resume = True
    Runner.from_cfg(cfg).train()
    assert Predictor("copy").network.head.pooling["kernel"] == "sigmoid"
    assert read_checkpoint("copy").record.state.completed_steps == 6
    assert read_checkpoint("one_cycle_in_stage_2").record.state.completed_steps == 5


def test_stored_config_retrains_with_its_original_defaults():
    assert run_dakb("train", "vit/config.py", "--full-precision") == 0
    model = Predictor("vit", precision="full")
    assert model.record.metadata.model_config["head"]["standardize"] is False
    assert [row.label for row in model.predict(list_query_images())] == [
        next(iter(top)) for top in EXPECTED["vit"]["stored"]["top"]
    ]


def test_resuming_finished_run_leaves_checkpoint_unchanged(capsys):
    before = Path("cnn/epoch_6.pth").read_bytes()
    assert run_dakb("train", "cnn/config.py", "--resume") == 0
    assert "on 3 held-out images (val)" in capsys.readouterr().out
    assert Path("cnn/epoch_6.pth").read_bytes() == before


def test_holdout_is_recognized_after_image_metadata_changes(capsys):
    for path in Path("photos").glob("*/*.png"):
        add_png_comment(path)
    assert run_dakb("test", "cnn") == 0
    assert "on 3 held-out images (val)" in capsys.readouterr().out


def test_unfinished_model_reports_completed_epoch_count(capsys):
    assert run_dakb("predict", "cnn_in_stage_1", list_query_images()[0]) == 0
    assert "epoch 2 of 6" in capsys.readouterr().err
