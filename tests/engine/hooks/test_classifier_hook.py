"""The classifier must suit its learning rate, and the weights that ``load_from`` supplies."""

import shutil

import pytest
import torch
from helpers import InterruptAtEpoch, build_tiny_config, read_weights, write_images
from mmengine.hooks import Hook

from dakb_mm.apis import train
from dakb_mm.engine import ClassifierCheckHook
from dakb_mm.utils.errors import UserError

STANDARDIZED = {"model.head.standardize": True}
NO_STAGE1 = {"train_cfg.stage1_epochs": 0}
ITERATIONS = {"train_cfg": {"_delete_": True, "by_epoch": False, "max_iters": 2}}
HIGH_LR = {"optim_wrapper.optimizer.lr": 1.0}
WARM_UP = {"param_scheduler": [{"type": "LinearLR", "start_factor": 1e-3, "end": 2}]}
ADAMW = {"optim_wrapper.optimizer": {"_delete_": True, "type": "AdamW", "lr": 3e-4}}


class InterruptBeforeTraining(Hook):
    def before_train(self, runner):
        self.classifier = runner.model.head.fc.eval()
        raise KeyboardInterrupt


def build_initial_classifier(cfg):
    hook = InterruptBeforeTraining()
    with pytest.raises(KeyboardInterrupt):
        train(cfg, hooks=[hook])
    return hook.classifier


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (NO_STAGE1, "standardize=True"),
        (ITERATIONS | ADAMW, "standardize=True"),
        ({"train_cfg.stage1_optimizer.lr": 0.01}, "standardize=True"),
        (STANDARDIZED, "standardize=False, or lower train_cfg.stage1_optimizer.lr"),
        (STANDARDIZED | NO_STAGE1 | HIGH_LR | WARM_UP, "lower optim_wrapper.optimizer.lr"),
        (STANDARDIZED | ITERATIONS | HIGH_LR, "standardize=False"),
    ],
)
def test_mismatched_learning_rate_is_refused(image_root, tmp_path, options, expected):
    with pytest.raises(UserError, match=expected):
        train(build_tiny_config(image_root, tmp_path, options))
    assert not (tmp_path / "config.py").exists()


def test_learning_rate_includes_classifier_multiplier(image_root, tmp_path):
    options = {"optim_wrapper.paramwise_cfg.custom_keys": {"head.fc": {"lr_mult": 1000}}}
    build_initial_classifier(build_tiny_config(image_root, tmp_path, NO_STAGE1 | options))


@pytest.mark.parametrize("options", [NO_STAGE1, STANDARDIZED], ids=["low", "high"])
def test_stored_run_with_mismatch_resumes(image_root, tmp_path, monkeypatch, options):
    cfg = build_tiny_config(image_root, tmp_path, options | {"train_cfg.max_epochs": 2})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ClassifierCheckHook, "before_run", lambda *_: None)
        train(cfg, hooks=[InterruptAtEpoch(1)])
    if options is STANDARDIZED:
        changed = options | {"train_cfg.stage1_optimizer.lr": 2.0}
        with pytest.raises(UserError, match="standardize=False"):
            train(build_tiny_config(image_root, tmp_path, changed), resume=True)
    assert train(cfg, resume=True).checkpoint.endswith("epoch_2.pth")


def test_plain_classifier_resumes_with_its_multiplier_under_default_head(image_root, tmp_path):
    key = "optim_wrapper.paramwise_cfg.custom_keys"
    options = {**WARM_UP, "train_cfg.stage1_epochs": 1, "train_cfg.max_epochs": 3}
    stored = build_tiny_config(image_root, tmp_path, options | {key: {"head.fc": {"lr_mult": 5}}})
    with pytest.raises(KeyboardInterrupt):
        train(stored, hooks=[InterruptAtEpoch(2)])
    cfg = build_tiny_config(image_root, tmp_path, options | {key: {"head.fc": {"lr_mult": 0.2}}})
    with pytest.raises(UserError, match="lr_mult was 5"):
        train(cfg, resume=True)
    del cfg.model.head["standardize"]
    assert train(cfg, resume=True).checkpoint.endswith("epoch_3.pth")


@pytest.mark.parametrize("stored_gain", [None, 1, 50])
@pytest.mark.parametrize("standardize", [True, False])
def test_load_from_keeps_logits_and_configured_standardization(
    finished_run, image_root, tmp_path, stored_gain, standardize
):
    weights = read_weights(finished_run)
    weight = weights["head.fc.weight"].double()
    descriptors = torch.rand(4, weight.shape[1]) / weight.shape[1] ** 0.5
    centre = descriptors.mean(0) * (stored_gain == 50)
    if stored_gain:
        weights["head.fc.gain"] = torch.tensor(float(stored_gain))
        weights.update({"head.fc.centre": centre, "head.fc.steps": torch.tensor(10)})
    torch.save({"state_dict": weights}, tmp_path / "source.pth")
    options = {"load_from": str(tmp_path / "source.pth"), "model.head.standardize": standardize}
    cfg = build_tiny_config(image_root, tmp_path / "run", options | NO_STAGE1)

    classifier = build_initial_classifier(cfg)
    assert getattr(classifier, "gain", 1) == (50 if standardize else 1)
    expected = (stored_gain or 1) * (descriptors - centre).double() @ weight.T
    expected += weights["head.fc.bias"]
    torch.testing.assert_close(classifier(descriptors).double(), expected, atol=1e-4, rtol=1e-4)
    assert "stores no class names" in next(tmp_path.rglob("*.log")).read_text()


def test_load_from_discards_classifier_of_other_classes(finished_run, tmp_path):
    root = write_images(tmp_path / "images", {"train": 4, "val": 1}, ("ant", "bee", "wasp"))
    options = {"load_from": str(finished_run), **NO_STAGE1}
    cfg = build_tiny_config(root, tmp_path / "run", options | STANDARDIZED)
    classifier = build_initial_classifier(cfg)
    assert classifier.gain == 50 and not classifier.weight.any() and not classifier.bias.any()
    assert "head.fc is not loaded" in next(tmp_path.rglob("*.log")).read_text()
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(UserError, match="untrained plain classifier"):
        train(build_tiny_config(root, tmp_path / "run", options))
