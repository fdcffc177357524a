"""The runner as MMPretrain's scripts build and call it."""

import pytest
import torch
from helpers import build_tiny_config, find_changed_weights, read_weights
from mmengine.config import Config, ConfigDict
from mmengine.runner import Runner
from mmpretrain.registry import RUNNERS

from dakb_mm.checkpoints import read_checkpoint
from dakb_mm.engine import FineGrainedRunner
from dakb_mm.evaluation.functional.score import TOP_1


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_run_config(work_dir, checkpoint_name):
    cfg = Config.fromfile(work_dir / "config.py")
    cfg.update(work_dir="logs", load_from=str(work_dir / checkpoint_name))
    return cfg


@pytest.mark.parametrize("has_runner_type", [True, False])
def test_script_trains_and_then_tests_stored_model(image_root, finished_run, has_runner_type):
    cfg = build_tiny_config(image_root, "run")
    if has_runner_type:
        runner = RUNNERS.build(cfg)
    else:
        cfg.pop("runner_type")
        runner = Runner.from_cfg(cfg)
    assert type(runner) is FineGrainedRunner
    runner.train()
    assert not find_changed_weights(read_weights(finished_run), read_weights("run"))
    val_score, test_score = runner.result.scores
    assert runner.val() == val_score.metrics
    runner.model.head.fc.weight.data.zero_()
    assert runner.test() == test_score.metrics
    assert runner.result.scores == [test_score]
    assert not find_changed_weights(read_weights("run"), runner.model.state_dict())


def test_test_after_val_scores_test_split(finished_run):
    val_score, test_score = read_checkpoint(finished_run).record.evaluation.scores
    runner = RUNNERS.build(read_run_config(finished_run, "epoch_4.pth"))
    assert runner.val() == val_score.metrics
    runner.test()
    assert runner.result.scores == [test_score]


def test_train_after_val_starts_from_loaded_weights(finished_run):
    cfg = read_run_config(finished_run, "epoch_4.pth")
    cfg.train_cfg.max_epochs = 1
    runner = RUNNERS.build(cfg)
    runner.val()
    runner.train()
    changed = find_changed_weights(read_weights(finished_run), read_weights("logs"))
    assert changed == {"head.fc.weight", "head.fc.bias"}


def test_script_tests_at_stored_image_size(finished_run):
    cfg = read_run_config(finished_run, "epoch_4.pth")
    cfg.test_dataloader.dataset.pipeline[1].scale = 64
    runner = Runner.from_cfg(cfg)
    runner.test()
    assert runner.test_dataloader.dataset.pipeline.transforms[1].scale == 32


def test_test_time_augmentation_keeps_its_pipeline_and_infers_class_count(finished_run, image_root):
    cfg = build_tiny_config(image_root, "logs", {"load_from": str(finished_run / "epoch_4.pth")})
    assert cfg.model.head.num_classes is None
    # This is what --tta does in MMPretrain's test.py.
    cfg.model = ConfigDict(type="mmpretrain.AverageClsScoreTTA", module=cfg.model)
    pipeline = cfg.test_dataloader.dataset.pipeline
    flips = [{"type": "RandomFlip", "prob": probability} for probability in (1.0, 0.0)]
    pipeline[-1] = {"type": "TestTimeAug", "transforms": [flips, [pipeline[-1]]]}
    runner = RUNNERS.build(cfg)
    assert TOP_1 in runner.test()
    assert len(runner.test_dataloader.dataset[0]["inputs"]) == 2
    assert not find_changed_weights(read_weights(finished_run), runner.model.module.state_dict())


def test_load_checkpoint_applies_revise_keys(finished_run, image_root):
    weights = read_weights(finished_run)
    torch.save({f"student.{name}": tensor for name, tensor in weights.items()}, "renamed.pth")
    runner = RUNNERS.build(build_tiny_config(image_root, "logs"))
    runner.load_checkpoint("renamed.pth", strict=True, revise_keys=[(r"^student\.", "")])
    assert not find_changed_weights(weights, runner.model.state_dict())
