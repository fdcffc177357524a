"""What each stage trains, and resuming in either stage."""

import shutil

import pytest
import timm
import torch
from helpers import InterruptAtEpoch, build_tiny_config, find_changed_weights, read_weights
from mmengine.runner import Runner
from safetensors.torch import save_file

from dakb_mm.apis import evaluate, train
from dakb_mm.checkpoints import read_checkpoint
from dakb_mm.utils.errors import UserError


@pytest.fixture(scope="module")
def pretrained_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "resnet.safetensors"
    save_file(timm.create_model("test_resnet", zero_init_last=False).state_dict(), path)
    return path


@pytest.fixture(scope="module")
def options(pretrained_path):
    return {
        "model.backbone.checkpoint_path": str(pretrained_path),
        "model.head.reduced_channels": 8,
        "default_hooks.checkpoint.max_keep_ckpts": -1,
        "param_scheduler": [{"type": "StepLR", "step_size": 1, "gamma": 0.5}],
    }


@pytest.fixture(scope="module")
def two_stage_run(image_root, options, tmp_path_factory):
    """Two epochs of each stage, with every checkpoint kept."""
    work_dir = tmp_path_factory.mktemp("run")
    train(build_tiny_config(image_root, work_dir, options))
    return work_dir


def test_stage1_changes_only_classifier(two_stage_run):
    changed = find_changed_weights(
        read_weights(two_stage_run / "epoch_1.pth"), read_weights(two_stage_run / "epoch_2.pth")
    )
    assert changed == {"head.fc.weight", "head.fc.bias"}


def test_stage1_keeps_pretrained_weights_and_statistics(two_stage_run, pretrained_path):
    source = timm.models.load_state_dict(str(pretrained_path))
    trained = read_weights(two_stage_run / "epoch_2.pth")
    backbone = {
        name.removeprefix("backbone.net."): tensor
        for name, tensor in trained.items()
        if "backbone" in name
    }
    assert "bn1.running_mean" in backbone
    assert not find_changed_weights(backbone, source)


def test_stage2_changes_every_weight(two_stage_run):
    before = read_weights(two_stage_run / "epoch_2.pth")
    assert before.keys() - find_changed_weights(
        before, read_weights(two_stage_run / "epoch_4.pth")
    ) == {"head.reduction.is_fitted"}


def test_each_stage_has_its_own_optimizer_and_scheduler(two_stage_run):
    states = [
        read_checkpoint(two_stage_run / f"epoch_{epoch}.pth").content["optimizer"]
        for epoch in (1, 2, 3)
    ]
    groups = [state["param_groups"][0] for state in states]
    # A checkpoint holds the learning rate of the epoch that follows it.
    assert [group["lr"] for group in groups] == [1.0, 1.0, 5e-4]
    assert [group["weight_decay"] for group in groups] == [1e-8, 1e-8, 1e-5]


@pytest.mark.parametrize("epoch", [1, 2, 3], ids=["in stage 1", "at the boundary", "in stage 2"])
def test_resumed_run_equals_uninterrupted_run(two_stage_run, image_root, options, tmp_path, epoch):
    shutil.copy(two_stage_run / f"epoch_{epoch}.pth", tmp_path)
    result = train(build_tiny_config(image_root, tmp_path, options), resume=True)
    # The cache is not copied, and embeddings from other batches have other rounding errors.
    tolerances = {"atol": 1e-3, "rtol": 1e-3} if epoch == 1 else {}
    torch.testing.assert_close(
        read_weights(result.checkpoint), read_weights(two_stage_run / "epoch_4.pth"), **tolerances
    )


def test_resuming_finished_run_only_scores_it(two_stage_run, image_root, options, tmp_path):
    shutil.copy(two_stage_run / "epoch_4.pth", tmp_path)
    result = train(build_tiny_config(image_root, tmp_path, options), resume=True)
    assert not find_changed_weights(
        read_weights(result.checkpoint), read_weights(two_stage_run / "epoch_4.pth")
    )
    assert result.scores[0].metrics.keys() == {"accuracy/top1", "accuracy/mean_per_class"}


def test_channel_reduction_is_fitted_once(two_stage_run, image_root, options, tmp_path):
    fitted = read_weights(two_stage_run / "epoch_1.pth")
    assert fitted["head.reduction.is_fitted"]
    tuning = {**options, "load_from": str(two_stage_run / "epoch_4.pth"), "train_cfg.max_epochs": 1}
    result = train(build_tiny_config(image_root, tmp_path, tuning))
    changed = find_changed_weights(
        read_weights(two_stage_run / "epoch_4.pth"), read_weights(result.checkpoint)
    )
    assert changed == {"head.fc.weight", "head.fc.bias"}


def test_testing_needs_no_pretrained_weights(two_stage_run, image_root, options, tmp_path):
    offline = {**options, "model.backbone.checkpoint_path": None, "model.backbone.pretrained": True}
    (score,) = evaluate(build_tiny_config(image_root, tmp_path, offline), two_stage_run).scores
    assert (score.split, score.image_count) == ("test", 9)
    assert [score] == evaluate(
        build_tiny_config(image_root, tmp_path, options), two_stage_run
    ).scores


def test_stock_runner_is_refused_with_instructions(image_root, tmp_path):
    cfg = build_tiny_config(image_root, tmp_path, {"model.head.num_classes": 3})
    keys = ("model", "work_dir", "train_dataloader", "train_cfg", "optim_wrapper", "default_scope")
    with pytest.raises(UserError, match=r"Runner\.from_cfg"):
        Runner(**{key: cfg[key] for key in keys}).train()


SCHEDULERS = [
    {"type": "ConstantLR"},
    {"type": "CosineAnnealingLR"},
    {"type": "CosineRestartLR", "periods": [50], "eta_min": 0},
    {"type": "ExponentialLR", "gamma": 0.9},
    {"type": "LinearLR"},
    {"type": "MultiStepLR", "milestones": [1]},
    {"type": "OneCycleLR", "eta_max": 0.01, "by_epoch": False},
    {"type": "OneCycleLR", "eta_max": 0.01, "by_epoch": False, "anneal_strategy": "linear"},
    {"type": "PolyLR"},
    {"type": "StepLR", "step_size": 1},
    {"type": "ReduceOnPlateauLR", "monitor": "accuracy/top1", "rule": "greater", "patience": 0},
    *({"type": f"{name}Momentum"} for name in ("Constant", "CosineAnnealing", "Linear", "Poly")),
    {"type": "CosineRestartMomentum", "periods": [50], "eta_min": 0},
    {"type": "ExponentialMomentum", "gamma": 0.9},
    {"type": "MultiStepMomentum", "milestones": [1]},
    {"type": "StepMomentum", "step_size": 1},
    {"type": "ReduceOnPlateauMomentum", "monitor": "accuracy/top1", "rule": "greater"},
]


def test_every_scheduler_and_ema_resume_exactly(image_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {
        "param_scheduler": SCHEDULERS,
        "custom_hooks": [{"type": "EMAHook", "momentum": 0.3}],
    }
    options |= {"train_cfg.stage1_epochs": 0, "train_cfg.val_interval": 1}
    options["model.head.standardize"] = True
    uninterrupted = train(build_tiny_config(image_root, "a", options))
    with pytest.raises(KeyboardInterrupt):
        train(build_tiny_config(image_root, "b", options), hooks=[InterruptAtEpoch(2)])
    with pytest.raises(UserError, match="its schedule ends at 4"):
        train(
            build_tiny_config(image_root, "b", {**options, "train_cfg.max_epochs": 9}), resume=True
        )
    train(build_tiny_config(image_root, "b", options), resume=True)
    torch.testing.assert_close(read_weights("b"), read_weights("a"))
    assert (
        evaluate(build_tiny_config(image_root, "b", options), "b").scores[0].metrics
        == uninterrupted.scores[1].metrics
    )
