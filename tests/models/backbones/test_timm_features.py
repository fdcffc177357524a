import re

import pytest
import timm
import torch
from helpers import REPOSITORY, build_data_samples, find_changed_weights
from mmengine.analysis import get_model_complexity_info
from mmengine.config import Config
from mmpretrain.models import ImageClassifier
from mmpretrain.registry import MODELS
from safetensors.torch import load_file, save_file
from timm.utils import ModelEmaV3

from dakb_mm.models import TimmFeatures
from dakb_mm.models.backbones.pretrained import skip_pretrained_weights
from dakb_mm.models.backbones.timm_features import load_missing_backbones
from dakb_mm.utils.errors import UserError


def build_classifier(backbone, **head):
    return MODELS.build(
        {
            "type": "FineGrainedClassifier",
            "backbone": backbone,
            "neck": {"type": "DualAttention"},
            "head": {"type": "KernelBilinearHead", "num_classes": 3, **head},
        }
    )


def make_timm_config(name, **kwargs):
    return {"type": "TimmFeatures", "model_name": name, **kwargs}


# timm initialises VGG's 120 million classifier weights before it discards them.
NARROW_CLASSIFIER = {"mlp_ratio": 0.01}
# The last map's (channels, height, width) for a 96 x 128 image, and the weights' mean red.
BACKBONES = {
    "vgg": (make_timm_config("vgg11", timm_options=NARROW_CLASSIFIER), (512, 6, 8), 0.485),
    "resnet": (make_timm_config("resnet50.tv_in1k"), (2048, 3, 4), 0.485),
    "resnet, last stride 1": (make_timm_config("resnet18", last_stride=1), (512, 6, 8), 0.485),
    "convnext": (make_timm_config("convnext_atto"), (320, 3, 4), 0.485),
    "efficientnet": (make_timm_config("efficientnet_b0"), (320, 3, 4), 0.485),
    "inception": (make_timm_config("inception_v3.tf_in1k"), (2048, 1, 2), 0.5),
    "swin": (make_timm_config("swin_tiny_patch4_window7_224"), (768, 3, 4), 0.485),
    "vit": (make_timm_config("vit_tiny_patch16_224"), (192, 6, 8), 0.5),
    "deit, two prefix tokens": (
        make_timm_config("deit_tiny_distilled_patch16_224"),
        (192, 6, 8),
        0.485,
    ),
    "fixed input size": (make_timm_config("mixer_s32_224"), (512, 7, 7), 0.5),
    "native vgg": ({"type": "VGG", "depth": 11, "with_last_pool": False}, (512, 6, 8), 0.485),
    "native resnet": ({"type": "ResNet", "depth": 18}, (512, 3, 4), 0.485),
    "native swin": ({"type": "SwinTransformer", "pad_small_map": True}, (768, 3, 4), 0.485),
}


@pytest.mark.parametrize("name", BACKBONES)
def test_neck_head_and_preprocessor_are_inferred_from_the_backbone(name):
    backbone, shape, mean_red = BACKBONES[name]
    model = build_classifier(backbone, reduced_channels=16)
    images = torch.randn(2, 3, 96, 128)
    assert model.extract_feat(images, stage="backbone")[-1].shape == (2, *shape)
    assert model.data_preprocessor.mean[0].item() == pytest.approx(255 * mean_red)

    model.loss(images, build_data_samples(0, 2))["loss"].backward()
    # DistributedDataParallel fails on a parameter that the loss does not reach.
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert model.eval().predict(torch.zeros(1, 3, 100, 90))[0].pred_score.isfinite().all()


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "swin_tiny_patch4_window7_224"])
def test_maps_match_timm_features_with_local_weights(name, tmp_path):
    source = timm.create_model(name).eval()
    save_file(source.state_dict(), tmp_path / "weights.safetensors")
    backbone = TimmFeatures(name, checkpoint_path=str(tmp_path / "weights.safetensors")).eval()

    images = torch.randn(1, *source.pretrained_cfg["input_size"])
    expected = source.forward_features(images)
    (result,) = backbone(images)
    if name == "test_vit":
        expected = expected[:, 1:]
        result = result.flatten(2).mT
    elif name.startswith("swin"):
        result = result.permute(0, 2, 3, 1)
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture
def pretrained_config(tmp_path):
    """A backbone with pretrained weights, in which no layer is zero."""
    source = timm.create_model("test_resnet", zero_init_last=False)
    save_file(source.state_dict(), tmp_path / "weights.safetensors")
    return make_timm_config("test_resnet", checkpoint_path=str(tmp_path / "weights.safetensors"))


def test_teacher_copy_of_a_new_model_has_the_pretrained_weights(pretrained_config):
    student = build_classifier(pretrained_config)
    teacher = build_classifier(pretrained_config)
    teacher.load_state_dict(student.state_dict())
    expected = load_file(pretrained_config["checkpoint_path"])
    assert not find_changed_weights(teacher.backbone.net.state_dict(), expected)
    assert student.backbone.is_init


def test_timm_ema_keeps_its_average_in_evaluation(pretrained_config):
    model = build_classifier(pretrained_config)
    ema = ModelEmaV3(model, decay=0.5)
    pretrained = load_file(pretrained_config["checkpoint_path"])["conv1.0.weight"]
    model.backbone.net.conv1[0].weight.data += 2
    ema.update(model)
    ema(torch.randn(1, 3, 32, 32))
    torch.testing.assert_close(ema.module.backbone.net.conv1[0].weight, pretrained + 1)


def test_complexity_analysis_of_get_flops_runs_on_a_new_model(pretrained_config):
    model = build_classifier(pretrained_config).eval()
    model.forward = model.extract_feat
    assert get_model_complexity_info(model, (3, 32, 32))["flops"] > 0


def test_reading_pretrained_weights_does_not_advance_the_rng(pretrained_config):
    states = []
    for is_skipped in (False, True):
        torch.manual_seed(0)
        with skip_pretrained_weights(is_skipped):
            build_classifier(pretrained_config)
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


def test_init_cfg_of_the_classifier_keeps_pretrained_weights(pretrained_config):
    init_cfg = {"type": "Constant", "layer": ["Conv2d", "Linear"], "val": 3}
    head = {"type": "LinearClsHead", "num_classes": 3, "in_channels": 96, "init_cfg": None}
    model = ImageClassifier(pretrained_config, head=head, init_cfg=init_cfg)
    model.init_weights()
    expected = load_file(pretrained_config["checkpoint_path"])
    assert not find_changed_weights(model.backbone.net.state_dict(), expected)
    assert (model.head.fc.weight == 3).all()


@pytest.mark.parametrize("prefix", ["backbone", "backbone."])
def test_pretrained_init_cfg_takes_the_place_of_the_download(prefix, tmp_path):
    source = build_classifier(make_timm_config("test_resnet"))
    torch.save({"state_dict": source.state_dict()}, tmp_path / "run.pth")
    init_cfg = {"type": "Pretrained", "checkpoint": str(tmp_path / "run.pth"), "prefix": prefix}
    model = build_classifier(make_timm_config("test_resnet", pretrained=True, init_cfg=init_cfg))
    model.init_weights()
    assert not find_changed_weights(source.backbone.state_dict(), model.backbone.state_dict())
    with pytest.raises(UserError, match="give init_cfg prefix='backbone'"):
        TimmFeatures("test_resnet", init_cfg=init_cfg | {"prefix": None})


def test_other_init_cfg_is_applied_or_refused():
    init_cfg = {"type": "Constant", "layer": "Conv2d", "val": 3}
    backbone = TimmFeatures("test_resnet", init_cfg=init_cfg)
    backbone.init_weights()
    assert (backbone.net.conv1[0].weight == 3).all()
    with pytest.raises(UserError, match="init_cfg contradicts"):
        TimmFeatures("test_resnet", pretrained=True, init_cfg=init_cfg)


def test_lora_adapters_alone_load_over_the_pretrained_weights(tmp_path):
    save_file(timm.create_model("test_vit").state_dict(), tmp_path / "weights.safetensors")
    module = make_timm_config("test_vit", checkpoint_path=str(tmp_path / "weights.safetensors"))
    config = {"type": "LoRAModel", "module": module, "rank": 2, "targets": [{"type": "qkv"}]}
    source = MODELS.build(config).eval()
    with skip_pretrained_weights():
        model = MODELS.build(config).eval()
    model.load_state_dict(source.state_dict())
    load_missing_backbones(model)
    images = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(model(images), source(images))


def test_manual_config_of_upstream_vgg_has_the_map_size_of_the_paper(tmp_path):
    page = (REPOSITORY / "docs/backbones.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (tmp_path / "mine.py").write_text(next(block for block in blocks if '"VGG"' in block))
    config = Config.fromfile(tmp_path / "mine.py").model
    config.head.update(num_classes=3, reduced_channels=8)
    model = MODELS.build(config)
    assert model(torch.randn(1, 3, 64, 64)).shape == (1, 3)
    images = torch.empty(1, 3, 448, 448, device="meta")
    assert model.backbone.to("meta")(images)[-1].shape == (1, 512, 28, 28)


def test_parameter_names_are_pinned():
    """Stored checkpoints depend on them."""
    convolutions = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)
    model = build_classifier(
        make_timm_config("vgg16.tv_in1k", timm_options=NARROW_CLASSIFIER), reduced_channels=8
    )
    assert list(model.state_dict()) == [
        *(
            f"backbone.net.features_{i}.{suffix}"
            for i in convolutions
            for suffix in ("weight", "bias")
        ),
        "neck.channel_squeeze.weight",
        "neck.channel_expand.weight",
        "neck.spatial_conv.weight",
        "head.reduction.weight",
        "head.reduction.is_fitted",
        "head.fc.weight",
        "head.fc.bias",
        *("head.fc.gain", "head.fc.centre", "head.fc.steps"),
    ]
    assert "net.layer4.0.conv1.weight" in TimmFeatures("test_resnet").state_dict()
    assert "net.stages_3.blocks.0.conv_dw.weight" in TimmFeatures("test_convnext").state_dict()
    assert "net.model.blocks.0.attn.qkv.weight" in TimmFeatures("test_vit").state_dict()


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        (make_timm_config("resnet5o"), "try resnet50"),
        (make_timm_config("resnet50.tv"), "no weights named"),
        (make_timm_config("test_vit", last_stride=1), "last_stride=1"),
        (
            make_timm_config("test_resnet", checkpoint_path="absent.pth"),
            "absent.pth does not exist",
        ),
        (
            make_timm_config("test_resnet", pretrained=True),
            "unreachable.*set model.backbone.checkpoint_path",
        ),
    ],
)
def test_invalid_config_error_suggests_a_fix(backbone, message):
    with pytest.raises(UserError, match=message):
        build_classifier(backbone)


def test_class_token_matches_timm_and_is_the_first_output():
    source = timm.create_model("test_vit")
    backbone = TimmFeatures("test_vit", class_token=True)
    backbone.net.model.load_state_dict(source.state_dict(), strict=False)
    images = torch.randn(2, 3, 160, 160)
    token, patches = backbone.eval()(images)
    tokens = torch.cat([token.flatten(2), patches.flatten(2)], dim=2).mT
    torch.testing.assert_close(tokens, source.eval().forward_features(images))


@pytest.mark.parametrize("name", ["test_convnext", "swin_tiny_patch4_window7_224"])
def test_first_order_uses_the_mean_without_a_class_token(name):
    model = build_classifier(
        make_timm_config(name, class_token=True), first_order=0.5, reduced_channels=8
    )
    assert len(model.backbone(torch.randn(1, 3, 64, 64))) == 1
    assert model(torch.randn(1, 3, 64, 64)).shape == (1, 3)


@pytest.mark.parametrize(
    ("stored", "prefix", "first_missing"),
    [("resnet34", "backbone.", "conv1.weight"), ("resnet18", "", "layer1.2.conv1.weight")],
)
def test_weight_file_with_missing_keys_is_rejected(stored, prefix, first_missing, tmp_path):
    state_dict = timm.create_model(stored).state_dict()
    tensors = {prefix + name: tensor for name, tensor in state_dict.items()}
    torch.save({"state_dict": tensors}, tmp_path / "weights.pth")
    with pytest.raises(UserError, match=f"of the weights of resnet34, such as {first_missing}"):
        TimmFeatures("resnet34", checkpoint_path=str(tmp_path / "weights.pth"))


def test_checkpoint_with_a_partial_backbone_is_rejected():
    stored = TimmFeatures("test_resnet", out_indices=1).state_dict()
    with pytest.raises(UserError, match=r"such as net\.layer2"):
        TimmFeatures("test_resnet").load_state_dict(stored, strict=False)


@pytest.mark.parametrize(
    ("name", "frozen", "trainable"),
    [
        ("resnet18", ("conv1", "bn1", "layer1"), "layer2"),
        ("test_convnext", ("stem", "stages_0"), "stages_1"),
        ("test_vit", ("model.cls_token", "model.patch_embed", "model.blocks.0"), "model.blocks.1"),
    ],
)
def test_frozen_stages_are_not_updated(name, frozen, trainable):
    backbone = TimmFeatures(name, frozen_stages=1).train()
    before = {key: value.clone() for key, value in backbone.net.state_dict().items()}
    backbone(torch.randn(2, 3, 64, 64))[-1].square().sum().backward()
    torch.optim.SGD(backbone.parameters(), 1.0).step()
    changed_keys = find_changed_weights(before, backbone.net.state_dict())
    assert not any(key.startswith(frozen) for key in changed_keys)
    assert any(key.startswith(trainable) for key in changed_keys)
    with pytest.raises(UserError, match="has only"):
        TimmFeatures(name, frozen_stages=99)


def test_norm_eval_keeps_the_statistics_and_trains_the_weights():
    backbone = TimmFeatures("test_resnet", norm_eval=True).train()
    backbone(torch.randn(2, 3, 64, 64))[-1].sum().backward()
    assert not backbone.net.bn1.running_mean.any() and backbone.net.bn1.weight.grad.any()


@pytest.mark.parametrize("name", ["vgg11", "test_resnet", "test_efficientnet", "test_vit"])
def test_checkpointing_saves_memory_and_changes_no_gradient(name):
    images = torch.randn(2, 3, 64, 64)
    gradients = []
    saved_sizes = []
    for grad_checkpointing in (False, True):
        torch.manual_seed(0)
        backbone = TimmFeatures(
            name,
            out_indices=(-3, -2, -1),
            grad_checkpointing=grad_checkpointing,
            timm_options=NARROW_CLASSIFIER if name == "vgg11" else None,
        )
        sizes = []

        def record_size(tensor, sizes=sizes):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            maps = backbone(images)
        sum(features.square().mean() for features in maps).backward()
        gradients.append([weight.grad for weight in backbone.parameters()])
        saved_sizes.append(sum(sizes))
    torch.testing.assert_close(*gradients)
    assert saved_sizes[1] < 0.6 * saved_sizes[0]


@pytest.mark.parametrize(
    ("name", "stage", "expected"),
    [("test_efficientnet", 2, True), ("test_efficientnet", 4, False), ("test_resnet", 2, False)],
)
def test_unused_parameters_are_those_that_get_no_gradient(name, stage, expected):
    backbone = TimmFeatures(name, out_indices=stage)
    assert backbone.has_unused_parameters is expected
    assert backbone.net.training
    assert all(weight.grad is None for weight in backbone.parameters())
    backbone(torch.randn(2, 3, 64, 64))[-1].sum().backward()
    assert any(weight.grad is None for weight in backbone.parameters()) is expected
