"""Which weights and which input statistics a backbone gets, through each entry point."""

import copy

import mmpretrain
import pytest
import timm
import torch
from helpers import build_tiny_config, find_changed_weights, read_weights
from mmengine.config import Config
from mmengine.runner import Runner
from mmpretrain.registry import MODELS
from safetensors.torch import load_file, save_file

from dakb_mm import Predictor
from dakb_mm.apis import evaluate, train
from dakb_mm.checkpoints import read_checkpoint
from dakb_mm.engine import FineGrainedRunner
from dakb_mm.utils.errors import UserError

IMAGENET = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}
STATISTICS_KEY = "backbone.target_statistics"
# The weights of test_resnet have a mean and a std of 0.5.
STOCK_MODEL = {
    "type": "ImageClassifier",
    "backbone": {"type": "TimmFeatures", "model_name": "test_resnet", "out_indices": 2},
    "head": {"type": "KernelBilinearHead", "num_classes": 3, "in_channels": 48},
    "data_preprocessor": IMAGENET,
}


@pytest.fixture
def weights_path(tmp_path):
    path = tmp_path / "pretrained.safetensors"
    save_file(timm.create_model("test_resnet").state_dict(), path)
    return path


@pytest.fixture(params=[Runner, FineGrainedRunner], ids=lambda cls: cls.__name__)
def cfg(request, image_root, weights_path, tmp_path):
    """One epoch with a learning rate of 0, for each runner that MMPretrain's scripts may build."""
    dataset = {
        "type": "CustomDataset",
        "data_root": str(image_root / "train"),
        "pipeline": [{"type": "LoadImageFromFile"}, {"type": "PackInputs"}],
    }
    loader = {
        "dataset": dataset,
        "batch_size": 6,
        "sampler": {"type": "DefaultSampler"},
        "collate_fn": {"type": "default_collate"},
    }
    config = {
        "model": copy.deepcopy(STOCK_MODEL),
        "default_scope": "mmpretrain",
        "work_dir": str(tmp_path / "run"),
        "train_dataloader": loader,
        "train_cfg": {"by_epoch": True, "max_epochs": 1},
        "optim_wrapper": {"optimizer": {"type": "SGD", "lr": 0}},
        "test_dataloader": loader,
        "test_cfg": {},
        "test_evaluator": {"type": "Accuracy"},
    }
    config["model"]["backbone"] |= {"checkpoint_path": str(weights_path), "norm_eval": True}
    if request.param is FineGrainedRunner:
        config["default_hooks"] = {"checkpoint": {"type": "SafeCheckpointHook"}}
    return Config(config)


def build_runner(cfg, **changes):
    cfg = copy.deepcopy(cfg)
    cfg.merge_from_dict(changes)
    return Runner.from_cfg(cfg)


def test_whole_checkpoint_needs_no_pretrained_weights(cfg, weights_path, tmp_path):
    expected = build_runner(cfg).train().backbone.state_dict()
    checkpoint = str(tmp_path / "run/epoch_1.pth")
    stored_config = read_checkpoint(checkpoint).record.metadata.model_config
    assert stored_config["backbone"]["checkpoint_path"] == str(weights_path)
    weights_path.unlink()

    tester = build_runner(cfg, load_from=checkpoint)
    tester.test()
    models = [
        tester.model,
        build_runner(cfg, load_from=checkpoint, work_dir=str(tmp_path / "next")).train(),
        build_runner(cfg, resume=True, **{"train_cfg.max_epochs": 2}).train(),
        Predictor(checkpoint).network,
        mmpretrain.get_model(cfg, checkpoint),
        mmpretrain.get_model(cfg, checkpoint, head={"topk": (1,)}),
    ]
    for model in models:
        assert not find_changed_weights(expected, model.backbone.state_dict())


@pytest.mark.parametrize("source", ["head only", "nothing to resume"])
def test_backbone_that_no_checkpoint_supplies_is_pretrained(source, cfg, weights_path, tmp_path):
    torch.save({"state_dict": {"head.fc.bias": torch.ones(3)}}, tmp_path / "head.pth")
    changes = (
        {"load_from": str(tmp_path / "head.pth")} if source == "head only" else {"resume": True}
    )
    model = build_runner(cfg, **changes).train()
    assert not find_changed_weights(model.backbone.net.state_dict(), load_file(weights_path))


def compute_maps(model, pixels):
    return model.eval().backbone(model.data_preprocessor({"inputs": pixels})["inputs"])[-1]


@pytest.mark.parametrize(
    ("preprocessor", "is_stored_model", "expected_statistics"),
    [
        (IMAGENET, False, {"mean": [127.5] * 3, "std": [127.5] * 3}),
        (IMAGENET, True, IMAGENET),
        ({"mean": [9] * 3, "std": [70] * 3}, False, {"mean": [9] * 3, "std": [70] * 3}),
    ],
    ids=["inherited values", "checkpoint without the conversion", "custom values"],
)
def test_input_statistics_under_stock_classifier(
    preprocessor, is_stored_model, expected_statistics
):
    model = MODELS.build(copy.deepcopy(STOCK_MODEL | {"data_preprocessor": preprocessor}))
    if is_stored_model:
        weights = model.state_dict()
        del weights[STATISTICS_KEY]
        model.load_state_dict(weights)
    pixels = torch.randint(256, (2, 3, 32, 32))
    actual = compute_maps(model, pixels)
    mean, std = torch.tensor(list(expected_statistics.values())).double()[..., None, None]
    expected = model.backbone.net.double()((pixels - mean) / std)[-1]
    torch.testing.assert_close(actual.double(), expected, atol=1e-4, rtol=1e-4)


def test_checkpoint_keeps_its_input_statistics_in_testing_and_in_timm(image_root, tmp_path):
    cfg = build_tiny_config(image_root, tmp_path / "run", {"train_cfg.max_epochs": 2})
    cfg.model = copy.deepcopy(STOCK_MODEL)
    cfg.model.head.standardize = False
    path = train(cfg).checkpoint
    assert (read_weights(path)[STATISTICS_KEY] == 127.5).all()
    assert (
        timm.create_model("dakb", checkpoint_path=path, backbone="test_resnet").pretrained_cfg[
            "mean"
        ]
        == (0.5,) * 3
    )

    content = torch.load(path)
    del content["state_dict"][STATISTICS_KEY]
    torch.save(content, tmp_path / "earlier.pth")
    assert evaluate(cfg, tmp_path / "earlier.pth").scores
    statistics = Predictor(tmp_path / "earlier.pth").network.backbone.target_statistics
    torch.testing.assert_close(statistics, torch.tensor(list(IMAGENET.values())))
    model = timm.create_model(
        "dakb", backbone="test_resnet", checkpoint_path=tmp_path / "earlier.pth"
    )
    assert model.pretrained_cfg["mean"] == pytest.approx((0.485, 0.456, 0.406))


def test_upstream_vgg_with_its_classifier_is_refused():
    config = STOCK_MODEL | {"backbone": {"type": "VGG", "depth": 11, "num_classes": 1000}}
    with torch.device("meta"), pytest.raises(UserError, match="num_classes=-1"):
        MODELS.build(config | {"data_preprocessor": None})
