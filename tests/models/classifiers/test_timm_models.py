import re

import pytest
import timm
import timm.optim
import torch
from helpers import REPOSITORY, build_tiny_config, run_dakb

from dakb_mm import Predictor
from dakb_mm.apis import train
from dakb_mm.utils.errors import UserError

# Initialising all blocks of a ViT, or the VGG classifier that timm then discards, takes seconds.
SMALL_MODEL_KWARGS = {
    "dakb_dinov2_base": {"depth": 1},
    "dakb_dinov2_small": {"depth": 1},
    "dakb_vgg16": {"mlp_ratio": 0.01},
}


@pytest.mark.parametrize("name", timm.list_models("dakb_*"))
def test_model_implements_the_timm_api(name):
    kwargs = SMALL_MODEL_KWARGS.get(name, {})
    model = timm.create_model(name, num_classes=20, **kwargs).eval()
    images = torch.randn(2, 3, 64, 64)
    side = 224 if "dinov2" in name else 448
    assert timm.data.resolve_model_data_config(model)["input_size"] == (3, side, side)
    assert [255 * value for value in model.pretrained_cfg["mean"]] == model.backbone.mean
    features = model.forward_features(images)
    descriptors = model.forward_head(features, pre_logits=True)
    assert features.shape[1] == model.num_features
    assert descriptors.shape == (2, model.head_hidden_size)
    torch.testing.assert_close(model(images), model.get_classifier()(descriptors))
    model.reset_classifier(0)
    torch.testing.assert_close(model(images), descriptors)
    model.reset_classifier(3)
    assert model(images).shape == (2, model.num_classes) == (2, 3)


def test_timm_model_loads_a_training_checkpoint(image_root, tmp_path):
    options = {"model.backbone.model_name": "vgg16", "model.backbone.out_indices": (1,)}
    options["model.backbone.timm_options"] = SMALL_MODEL_KWARGS["dakb_vgg16"]
    checkpoint = train(build_tiny_config(image_root, tmp_path, options)).checkpoint
    model = timm.create_model(
        "dakb_vgg16",
        num_classes=3,
        out_indices=1,
        checkpoint_path=checkpoint,
        **SMALL_MODEL_KWARGS["dakb_vgg16"],
    )
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(model.eval()(images), Predictor(checkpoint).network(images))


@pytest.fixture(scope="module")
def custom_run(image_root, tmp_path_factory):
    """A run whose settings show in no weight's shape."""
    work_dir = tmp_path_factory.mktemp("custom")
    options = {"model.head.normalize": "global", "model.head.alpha": 0.3, "train_cfg.max_epochs": 2}
    train(build_tiny_config(image_root, work_dir, options))
    return work_dir


@pytest.mark.parametrize("source", ["", "epoch_2.pth", "model/model.safetensors"])
def test_checkpoint_path_applies_stored_settings(source, custom_run):
    if source.startswith("model/"):
        assert run_dakb("export", custom_run, "--out", custom_run / "model") == 0
    model = timm.create_model("dakb", backbone="test_resnet", checkpoint_path=custom_run / source)
    images = torch.randn(2, 3, 32, 32)
    expected = Predictor(custom_run, precision="full").network(images)
    torch.testing.assert_close(model.eval()(images), expected)


def test_arguments_take_precedence_over_stored_settings(custom_run):
    kwargs = {"backbone": "test_resnet", "checkpoint_path": custom_run}
    model = timm.create_model("dakb", head={"alpha": 0.5}, **kwargs)
    assert "alpha=0.5" in repr(model.head) and "normalize='global'" in repr(model.head)
    with pytest.raises(UserError, match=r"does not fit the other arguments .*head\.fc"):
        timm.create_model("dakb", num_classes=7, **kwargs)


def test_checkpoint_of_another_architecture_is_refused(pyramid_run):
    with pytest.raises(UserError, match="modules that timm's DAKB lacks"):
        timm.create_model("dakb", backbone="test_resnet", checkpoint_path=pyramid_run)


def test_checkpoint_path_loads_a_bare_state_dict(tmp_path):
    source = timm.create_model("dakb", backbone="test_resnet", num_classes=3)
    torch.save(source.state_dict(), tmp_path / "bare.pth")
    kwargs = {"backbone": "test_resnet", "num_classes": 3, "checkpoint_path": tmp_path / "bare.pth"}
    torch.testing.assert_close(
        timm.create_model("dakb", **kwargs).state_dict(), source.state_dict()
    )


@pytest.mark.parametrize(
    ("backbone", "kwargs"),
    [
        ("test_resnet", {}),
        ("test_efficientnet", {}),
        ("test_convnext", {"neck": {"type": None}}),
        ("test_vit", {}),
        ("test_vit", {"class_attention": True, "head": {"reduced_channels": 8}}),
        ("swin_tiny_patch4_window7_224", {"depths": (1, 1, 1, 1), "embed_dim": 24}),
    ],
)
def test_any_backbone_implements_the_timm_api(backbone, kwargs):
    model = timm.create_model("dakb", backbone=backbone, num_classes=3, **kwargs).eval()
    data_config = timm.data.resolve_model_data_config(model)
    assert data_config["std"] == timm.get_pretrained_cfg(backbone).std
    images = torch.randn(2, 3, 64, 64)
    features, maps = model.forward_intermediates(images)
    torch.testing.assert_close(features, model.forward_features(images))
    assert model.forward_head(features).shape == (2, 3)
    channel_counts = [stage["num_chs"] for stage in model.feature_info]
    assert [stage_map.shape[1] for stage_map in maps] == channel_counts


def test_manual_examples_run(custom_run):
    page = (REPOSITORY / "docs/timm.md").read_text(encoding="utf-8")
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    code = code.replace("pretrained=True", "pretrained=False")
    namespace = {}
    exec(code.replace('"work_dirs/photos"', repr(str(custom_run))), namespace)
    assert namespace["logits"].shape == (2, 20)
    assert namespace["model"].backbone.model_name == "test_resnet"


@pytest.mark.parametrize("name", ["dakb_resnet18", "dakb_convnext_tiny", "dakb_dinov2_small"])
def test_model_supports_timm_training_script_options(name):
    kwargs = {"in_chans": 1, "drop_rate": 0.1, "drop_path_rate": 0.1, "drop_block_rate": None}
    model = timm.create_model(name, num_classes=3, global_pool=None, scriptable=False, **kwargs)
    model.set_grad_checkpointing()
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", 1e-3, layer_decay=0.5)
    scales = {
        id(parameter): group["lr_scale"]
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    assert scales[id(model.head.fc.weight)] == 1 and min(scales.values()) < 0.01
    images = torch.randn(2, 1, 64, 64)
    model(images).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())

    final, maps = model.eval().forward_intermediates(images)
    torch.testing.assert_close(final, model.forward_features(images))
    assert [features.shape[1] for features in maps] == [
        stage["num_chs"] for stage in model.feature_info
    ]
    last_two = model.forward_intermediates(images, 2, intermediates_only=True)
    torch.testing.assert_close(last_two, maps[-2:])


def test_features_only_and_unsupported_arguments():
    images = torch.randn(1, 3, 64, 64)
    net = timm.create_model("dakb_resnet18", features_only=True, out_indices=(2, 4))
    assert (
        [features.shape[1] for features in net(images)] == net.feature_info.channels() == [128, 512]
    )
    unpooled = timm.create_model("dakb_resnet18", num_classes=0, global_pool="").eval()
    assert unpooled(images).shape == (1, 512, 2, 2)
    with pytest.raises(ValueError, match="global_pool='avg' has no meaning"):
        timm.create_model("dakb_resnet18", global_pool="avg")
    with pytest.raises(UserError, match="has a fixed backbone"):
        timm.create_model("dakb_resnet18", backbone="resnet50")
    with pytest.raises(UserError, match="first_order needs the class token"):
        timm.create_model("dakb", backbone="test_vit", class_token=True, head={"first_order": 0.5})
    with pytest.raises(ValueError, match="no residual paths"):
        timm.create_model("dakb_vgg16", drop_path_rate=0.1)
