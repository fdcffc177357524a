"""Checkpoints survive a kill and a divergence, and loading one executes no code."""

import copy
import os
import signal

import pytest
import torch
from helpers import InterruptAtEpoch, PickledCall, build_tiny_config, run_dakb, run_python
from mmpretrain import ImageClassificationInferencer

from dakb_mm import Predictor
from dakb_mm.apis import evaluate, train
from dakb_mm.checkpoints import read_checkpoint
from dakb_mm.evaluation.functional.score import TOP_1
from dakb_mm.utils.errors import UserError

KILL_DURING_SAVE_SCRIPT = """
import gc, os, signal
from mmengine.fileio import LocalBackend
from dakb_cli import main

original_put = LocalBackend.put
saved_paths = []

def put_and_kill(backend, content, path):
    saved_paths.append(path)
    if len(saved_paths) == 3:
        original_put(backend, content[:1000], path)
        os.kill(os.getpid(), signal.SIGKILL)
    original_put(backend, content, path)

LocalBackend.put = put_and_kill
gc.freeze()  # mmengine collects garbage for each dataset that it builds.
main(["train", "mine.py"])
"""


def test_run_killed_during_save_resumes_and_prunes_checkpoints(image_root, tmp_path):
    cfg = build_tiny_config(
        image_root, tmp_path / "run", {"default_hooks.checkpoint.max_keep_ckpts": 1}
    )
    cfg.dump(tmp_path / "mine.py")
    assert run_python("-c", KILL_DURING_SAVE_SCRIPT, cwd=tmp_path).returncode == -signal.SIGKILL
    assert read_checkpoint(tmp_path / "run" / "epoch_2.pth").content["meta"]["epoch"] == 2
    (tmp_path / "run" / "last_checkpoint").write_text("")
    train(cfg, resume=True)
    assert [path.name for path in (tmp_path / "run").rglob("*.pth")] == ["epoch_4.pth"]
    assert not list((tmp_path / "run").glob("*partial"))


@pytest.mark.parametrize("learning_rate", [1e6, 1e30])
def test_diverged_run_keeps_last_checkpoint_and_resumes(image_root, tmp_path, learning_rate):
    cfg = build_tiny_config(image_root, tmp_path, {"default_hooks.checkpoint.max_keep_ckpts": 1})
    diverging_cfg = copy.deepcopy(cfg)
    diverging_cfg.optim_wrapper.optimizer.lr = learning_rate
    with pytest.raises(UserError, match=r"diverged.*epoch_2.pth is kept: lower optim_wrapper"):
        train(diverging_cfg)
    assert Predictor(tmp_path).compute_logits(image_root / "val/gull/0.png").isfinite().all()
    assert train(cfg, resume=True).checkpoint.endswith("_4.pth")


def test_out_dir_holds_checkpoints_and_run_resumes_from_it(image_root, tmp_path):
    hook = {
        "_delete_": True,
        "type": "CheckpointHook",
        "interval": 1,
        "out_dir": str(tmp_path / "out"),
    }
    cfg = build_tiny_config(image_root, tmp_path / "run", {"default_hooks.checkpoint": hook})
    with pytest.raises(KeyboardInterrupt):
        train(cfg, hooks=[InterruptAtEpoch(3)])
    assert train(cfg, resume=True).checkpoint == str(tmp_path / "out/run/epoch_4.pth")
    assert read_checkpoint(tmp_path / "out/run").record.state.is_finished
    assert not list(tmp_path.glob("run/*.pth"))


@pytest.fixture(scope="module")
def stage1_run(image_root, tmp_path_factory):
    """Fifteen epochs of stage 1, which classify every image correctly."""
    work_dir = tmp_path_factory.mktemp("run")
    options = {
        "train_cfg.stage1_epochs": 15,
        "train_cfg.max_epochs": 15,
        "default_hooks.checkpoint.interval": 15,
    }
    result = train(build_tiny_config(image_root, work_dir, options))
    assert result.scores[0].metrics[TOP_1] == 100
    return work_dir


def test_stored_format_is_unchanged(stage1_run):
    meta = read_checkpoint(stage1_run / "epoch_15.pth").content["meta"]
    assert meta["dataset_meta"]["classes"] == ("finch", "gull", "wren")
    stored = meta["dakb_mm"]
    assert stored.keys() == {
        *("format", "model", "recipe", "classes", "class_values", "class_sizes", "calibration"),
        *("trust", "gallery", "scores", "photos", "progress"),
    }
    progress = stored["progress"]
    images = stored["photos"]
    assert stored["format"] == 3 and list(progress.pop("top1_by_epoch")) == [5, 10, 15]
    assert progress.pop("training_seconds") > 0
    assert progress == {"done": 15, "planned": 15, "unit": "epoch", "finished": True, "stage": 1}
    assert images.keys() == {"trained", "validated", "inherited", "root", "is_complete"}
    assert images["trained"][0][:3] == ["train/finch/0.png", "finch", ""]
    assert list(map(len, images["trained"][0][3])) == [16, 400, 16, 0]
    assert stored["recipe"]["test_dataloader"]["dataset"]["decoding"] == "draft-srgb"
    assert stored["model"]["data_preprocessor"]["mean"] == [127.5] * 3
    defaults = {"kernel": "sigmoid", "normalize": "channel", "eps": 1e-3, "first_order": 0.0}
    assert stored["model"]["head"].items() >= defaults.items()


def test_command_reads_checkpoint_once(stage1_run, image_root, tmp_path, monkeypatch):
    reads = []
    original_load = torch.load

    def record_load(*args, **kwargs):
        reads.append(args)
        return original_load(*args, **kwargs)

    monkeypatch.setattr(torch, "load", record_load)
    for command in (
        ["test", stage1_run / "config.py", stage1_run, "--work-dir", tmp_path],
        ["test", stage1_run],
        ["predict", stage1_run, image_root / "val"],
        ["report", stage1_run, "--out", tmp_path / "report.html"],
    ):
        reads.clear()
        assert (run_dakb(*command), len(reads)) == (0, 1)


def test_mmpretrain_inferencer_returns_class_names(stage1_run, image_root):
    inferencer = ImageClassificationInferencer(
        str(stage1_run / "config.py"), pretrained=str(stage1_run / "epoch_15.pth"), device="cpu"
    )
    images = sorted(image_root.glob("test/*/0.png"))
    results = inferencer([str(path) for path in images])
    assert [result["pred_class"] for result in results] == [path.parent.name for path in images]


@pytest.mark.parametrize("route", ["direct", "getattr"])
def test_checkpoint_that_calls_function_is_refused(image_root, tmp_path, route):
    marker = tmp_path / "marker"
    payload = (
        PickledCall(os.mkdir, str(marker))
        if route == "direct"
        else PickledCall(getattr, "", "__class__")
    )
    torch.save({"state_dict": {}, "meta": payload}, tmp_path / "model.pth")
    with pytest.raises(UserError, match="could run code"):
        evaluate(build_tiny_config(image_root, tmp_path), tmp_path / "model.pth")
    assert not marker.exists()


def test_resuming_does_not_execute_embedded_config(stage1_run, image_root, tmp_path):
    checkpoint = read_checkpoint(stage1_run / "epoch_15.pth").content
    marker = tmp_path / "marker"
    checkpoint["meta"]["config"] = checkpoint["meta"]["cfg"] = f"open({str(marker)!r}, 'w')"
    torch.save(checkpoint, tmp_path / "epoch_15.pth")
    result = train(
        build_tiny_config(
            image_root, tmp_path, {"train_cfg.stage1_epochs": 15, "train_cfg.max_epochs": 16}
        ),
        resume=True,
    )
    assert result.checkpoint.endswith("epoch_16.pth")
    assert not marker.exists()


def test_truncated_checkpoint_is_reported_as_damaged(stage1_run, tmp_path):
    (tmp_path / "half.pth").write_bytes((stage1_run / "epoch_15.pth").read_bytes()[:5000])
    with pytest.raises(UserError, match="damaged"):
        read_checkpoint(tmp_path / "half.pth")


def test_checkpoint_loads_with_either_solver(stage1_run, image_root, tmp_path):
    cfg = build_tiny_config(image_root, tmp_path, {"model.head.solver": "iterative"})
    assert evaluate(cfg, stage1_run).scores[0].metrics[TOP_1] == 100
