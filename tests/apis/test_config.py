import pytest
import torch
from helpers import build_data_samples
from mmengine.optim import build_optim_wrapper
from mmpretrain.registry import MODELS, TRANSFORMS

from dakb_mm.apis import list_shipped_configs, load_config
from dakb_mm.checkpoints.stored_config import parse_config_values
from dakb_mm.models.config import list_branches

CLASS_COUNTS = {"cub": 200, "cars": 196, "aircraft": 100}
# Initialising full-size backbones would dominate the time. These keep each one's interface, and
# the ResNet's 640 output channels still need a reduction.
SMALL_TIMM_OPTIONS = {
    "dinov2": {"depth": 1},
    "siglip": {"depth": 1},
    "resnet": {"layers": (1, 1, 1, 1), "channels": (16, 32, 64, 160)},
    "vgg": {"mlp_ratio": 0.01},
}


@pytest.mark.parametrize("name", list_shipped_configs())
def test_shipped_config_builds_and_takes_a_training_step(name, image_root):
    cfg = load_config(name)
    for branch in list_branches(cfg.model):
        branch.backbone.pretrained = False
        for family, timm_options in SMALL_TIMM_OPTIONS.items():
            if family in branch.backbone.model_name:
                branch.backbone.timm_options = (
                    branch.backbone.get("timm_options", {}) | timm_options
                )
    cfg.model.head.num_classes = cfg.model.head.num_classes or 3
    model = MODELS.build(cfg.model)
    initial_bias = model.head.fc.bias.clone()

    sample = {"img_path": str(image_root / "train" / "gull" / "0.png"), "gt_label": 1}
    for step in cfg.train_dataloader.dataset.pipeline:
        sample = TRANSFORMS.build(step)(sample)
    # A corner of the image makes the step cheaper.
    image = sample["inputs"][:, :64, :64]
    batch = {"inputs": torch.stack([image, 255 - image]), "data_samples": build_data_samples(1, 2)}
    log = model.train_step(batch, build_optim_wrapper(model, cfg.optim_wrapper))
    assert log["loss"].isfinite()
    assert not torch.equal(initial_bias, model.head.fc.bias)


@pytest.mark.parametrize(
    "name", [name for name in list_shipped_configs() if name.endswith(tuple(CLASS_COUNTS))]
)
def test_benchmark_config_follows_the_evaluation_protocol(name):
    cfg = load_config(name)
    assert cfg.model.head.num_classes == CLASS_COUNTS[name.rpartition("_")[2]]
    assert cfg.train_dataloader.dataset.split == "train"
    assert cfg.test_dataloader.dataset.split == "test"
    assert "save_best" not in cfg.default_hooks.checkpoint
    for loader in (cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader):
        has_banner_crop = {"type": "CropBottom", "pixels": 20} in loader.dataset.pipeline
        assert has_banner_crop == name.endswith("aircraft")
    assert ({"type": "MeanClassAccuracy"} in cfg.test_evaluator) == name.endswith("aircraft")


def test_image_size_keeps_the_resize_to_crop_ratio():
    cfg = load_config("dakb_vgg16_aircraft", image_size=224)
    resize, crop = cfg.test_dataloader.dataset.pipeline[2:4]
    assert (resize.scale, crop.crop_size) == (256, 224)


@pytest.mark.parametrize("name", ["dakb_vgg16_aircraft", "pyramid_lstm_resnet50_cub"])
def test_dumped_config_parses_to_the_same_values(name):
    cfg = load_config(name)
    assert parse_config_values(cfg.pretty_text, list(cfg)) == cfg.to_dict()
