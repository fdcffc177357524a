"""Too little device memory is found before training, and the batch size bounds its use."""

import pytest
import torch
from helpers import (
    TINY_FLAGS,
    build_closed_form_config,
    build_tiny_config,
    find_changed_weights,
    read_weights,
    run_dakb,
)

from dakb_mm.apis import train
from dakb_mm.engine.runners import device_runner
from dakb_mm.models import TimmFeatures


def limit_memory(monkeypatch, max_training_batch=99, max_frozen_batch=99):
    """Make the backbone refuse larger batches, and return the list of the sizes that it gets."""
    sizes = []
    original_forward = TimmFeatures.forward

    def run_limited_forward(backbone, images):
        sizes.append(len(images))
        if len(images) > (max_training_batch if torch.is_grad_enabled() else max_frozen_batch):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return original_forward(backbone, images)

    monkeypatch.setattr(TimmFeatures, "forward", run_limited_forward)
    return sizes


@pytest.mark.parametrize("limit", [{"max_training_batch": 3}, {"max_frozen_batch": 3}], ids=str)
def test_out_of_memory_is_reported_before_first_epoch(
    image_root, tmp_path, monkeypatch, capsys, limit
):
    limit_memory(monkeypatch, **limit)
    data = ["--data-root", image_root, "--work-dir", tmp_path]
    assert run_dakb("train", "dakb_convnext_own", *data, *TINY_FLAGS) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "out of memory" in line and "train_dataloader.batch_size" in line
    assert not list(tmp_path.glob("*.pth"))


@pytest.mark.parametrize("build", [build_tiny_config, build_closed_form_config])
def test_no_forward_pass_exceeds_batch_size(image_root, tmp_path, monkeypatch, build):
    sizes = limit_memory(monkeypatch)
    options = {"train_dataloader.batch_size": 2, "model.head.reduced_channels": 8}
    train(build(image_root, tmp_path, options))
    assert run_dakb("predict", tmp_path, image_root / "test", "--batch-size", 2) == 0
    assert max(sizes) == 2


def test_trial_step_does_not_change_trained_weights(image_root, tmp_path, monkeypatch):
    options = {"model.head.reduced_channels": 8, "model.head.standardize": True}
    options["train_cfg.stage1_optimizer.lr"] = 0.01
    options["model.backbone.timm_options"] = {"drop_path_rate": 0.5}
    actual = read_weights(train(build_tiny_config(image_root, tmp_path / "a", options)).checkpoint)
    monkeypatch.setattr(device_runner.DeviceRunner, "_run_trial_step", lambda _: None)
    expected = read_weights(
        train(build_tiny_config(image_root, tmp_path / "b", options)).checkpoint
    )
    assert not find_changed_weights(actual, expected)


def test_final_validation_is_not_repeated(image_root, tmp_path, monkeypatch):
    sizes = limit_memory(monkeypatch)
    options = {"train_cfg.stage1_epochs": 0, "train_cfg.max_epochs": 1}
    options["model.head.standardize"] = True
    result = train(build_tiny_config(image_root, tmp_path, options))
    assert [(score.split, score.image_count) for score in result.scores] == [
        ("val", 6),
        ("test", 9),
    ]
    # An epoch, the two images that check it for divergence, and each scored image once.
    assert sum(sizes) == 12 + 2 + 6 + 9
