"""Runs every command on the strict device, in the current directory. See test_strict_device.py."""

import runpy
from pathlib import Path

import pytest
import strict_device
import torch
from helpers import (
    REPOSITORY,
    TINY,
    TINY_DEFAULT,
    TINY_FLAGS,
    InterruptAtEpoch,
    build_tiny_config,
    build_tiny_pyramid_config,
    run_dakb,
    write_image,
    write_images,
)

from dakb_mm import PhotoClassifier
from dakb_mm.apis import load_config, train
from dakb_mm.apps.benchmark import pooling_tables
from dakb_mm.models.backbones import siglip
from dakb_mm.models.contract import build_model

DEVICE = strict_device.DEVICE


def run_on_device(command, *arguments):
    assert run_dakb(command, "--device", DEVICE, *arguments) == 0, (command, arguments)


def check_device_is_strict():
    tensor = torch.ones(2, device=DEVICE)
    for invalid_call in (tensor.double, tensor.numpy, lambda: tensor + torch.ones(2)):
        with pytest.raises((TypeError, RuntimeError)):
            invalid_call()


def write_cub(root):
    """Write four training and two test images for each of the first three classes."""
    samples = [(label, index) for label in (1, 2, 3) for index in range(6)]
    for label, index in samples:
        write_image(root / f"images/{label}/{index}.png", label)
    lists = {
        "classes": [f"{label:03}.bird" for label in range(1, 201)],
        "images": [f"{label}/{index}.png" for label, index in samples],
        "image_class_labels": [label for label, _ in samples],
        "train_test_split": [int(index < 4) for _, index in samples],
    }
    for name, values in lists.items():
        lines = [f"{row_id} {value}\n" for row_id, value in enumerate(values, 1)]
        (root / f"{name}.txt").write_text("".join(lines))


def build_tiny_step_model(config):
    """Replace the step benchmark's VGG-16, which is slow. tests/cli runs the real one."""
    config["backbone"]["model_name"] = "test_resnet"
    return build_model(config)


def rehearse_make_gpu():
    """Train both stages and the closed-form fit, then test, explain and export in both formats."""
    write_cub(Path("cub"))
    pooling_tables.build_model = build_tiny_step_model
    check_gpu = runpy.run_path(str(REPOSITORY / "tools/check_gpu.py"))["main"]
    flags = ["--device", DEVICE, "--cub", "cub", "--photos", "images", "--out", "gpu"]
    assert check_gpu([*flags, "--rehearse"]) == 0
    return next(Path("gpu").glob("*/default"))


def resume_in_stage_2():
    with pytest.raises(KeyboardInterrupt):
        train(
            build_tiny_config("images", "resumed", {"device": DEVICE}), hooks=[InterruptAtEpoch(3)]
        )
    run_on_device("train", "resumed/config.py", "--resume")
    run_on_device("test", "resumed/config.py", "resumed")
    return "resumed"


def train_pyramid():
    build_tiny_pyramid_config("images", "pyramid").dump("pyramid.py")
    run_on_device("train", "pyramid.py", "--cfg-options", "train_cfg.max_epochs=1")
    return "pyramid"


def train_joined_default():
    siglip.encode_class_names = lambda names: torch.randn(len(names), 32)
    estimator = PhotoClassifier(options=TINY_DEFAULT, image_size=32, device=DEVICE).fit("images")
    assert estimator.guess("images/test", ["gull", "wren"]).shape[1] == 2
    assert len(estimator.suggest("images/test", 3)) == 3
    assert len(estimator.predict("images/test")) == 6
    options = TINY_DEFAULT | {"device": DEVICE}
    kwargs = {"data_root": "images", "work_dir": "joined", "image_size": 32, "fine_tune": 1}
    train(load_config("dakb_best_own", options=options, **kwargs))
    return "joined"


if __name__ == "__main__":
    strict_device.install()
    check_device_is_strict()
    write_images(Path("images"), {"train": 4, "val": 2, "test": 2})
    trainers = (rehearse_make_gpu, resume_in_stage_2, train_pyramid, train_joined_default)
    for index, train_model in enumerate(trainers):
        model = train_model()
        run_on_device("predict", model, "images/test", "--flip")
        run_on_device(
            "explain",
            model,
            "images/test/wren/0.png",
            "--channels",
            "--out",
            f"explanations_{index}",
        )
        run_on_device("report", model, "--out", f"report_{index}.html")
    stage_1_only = f"train_cfg.max_epochs={TINY['train_cfg.stage1_epochs']}"
    configs = ("bcnn_vgg16_cub", "dakb_vgg16_cub")
    run_on_device("compare", *configs, "--data-root", "images", *TINY_FLAGS, stage_1_only)
    sizes = ("--batch-size", 1, "--channels", 8, "--image-size", 64, "--repeats", 1)
    run_on_device("benchmark", *sizes, "--only", "power", "head", "growth")
