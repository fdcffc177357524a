from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
from helpers import build_data_samples
from mmpretrain.registry import MODELS

from dakb_mm.models import AttentionWeighting, TimmFeatures
from dakb_mm.utils.errors import UserError

SMALL = {"embed_dim": 32, "depth": 2, "num_heads": 2}
TRANSFORMERS = {
    "plain": ("vit_tiny_patch16_224", {}),
    "registers": ("vit_small_patch14_reg4_dinov2", {}),
    "qk-norm": ("vit_tiny_patch16_224", {"qk_norm": True}),
    "post-norm": ("vit_base_patch16_rpn_224", {"class_token": True}),
    "distilled": ("deit_tiny_distilled_patch16_224", {}),
    "rope": ("eva02_tiny_patch14_224", {}),
    "position bias": ("beit_base_patch16_224", {"img_size": 64}),
}


def make_backbone_config(variant="registers", **kwargs):
    name, options = TRANSFORMERS[variant]
    config = {"model_name": name, "timm_options": SMALL | options, "class_attention": True}
    return config | kwargs


def build_classifier(backbone, **head):
    return MODELS.build(
        {
            "type": "FineGrainedClassifier",
            "backbone": {"type": "TimmFeatures", **backbone},
            "neck": {"type": "AttentionWeighting"},
            "head": {"type": "KernelBilinearHead", "num_classes": 3, "reduced_channels": 8, **head},
        }
    )


def perturb_weights(module):
    """Add noise, since an untrained model's near-uniform attention would hide errors."""
    with torch.no_grad():
        for weight in module.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
    return module.eval()


@pytest.mark.parametrize("out_indices", [-1, 0, (0, 1)])
@pytest.mark.parametrize("variant", TRANSFORMERS)
def test_class_attention_matches_timm_attention(variant, out_indices):
    backbone = perturb_weights(
        TimmFeatures(**make_backbone_config(variant, out_indices=out_indices))
    )
    images = torch.randn(2, 3, 50, 75)
    *earlier, weights, last = backbone(images)

    plain = TimmFeatures(
        **make_backbone_config(variant, out_indices=out_indices, class_attention=False)
    )
    plain.load_state_dict(backbone.state_dict())
    assert all(map(torch.equal, plain.eval()(images), (*earlier, last)))

    attention = plain.net.model.blocks[-1].attn
    recorded = []
    attention.fused_attn = False
    attention.attn_drop.register_forward_hook(lambda _, __, output: recorded.append(output))
    plain.double()(images.double())
    to_patches = recorded[0][:, :, 0, plain.net.model.num_prefix_tokens :]
    expected = (to_patches / to_patches.mean(-1, keepdim=True)).mean(1)
    assert weights.shape == (2, 1, *last.shape[2:])
    torch.testing.assert_close(weights.flatten(1).double(), expected, atol=1e-4, rtol=1e-3)


def test_neck_weights_the_last_map_and_keeps_the_class_token_first():
    model = perturb_weights(
        build_classifier(make_backbone_config(class_token=True), first_order=0.3)
    )
    images = torch.randn(2, 3, 56, 70)
    feats = model.backbone(images)
    token, weights, patches = feats
    torch.testing.assert_close(model.neck(feats), (token, patches * weights.sqrt()))
    torch.testing.assert_close(list(model.neck.heat_maps(feats).values()), [weights[:, 0]])
    assert model(images).shape == (2, 3)


@pytest.mark.parametrize("name", ["test_convnext", "vit_base_patch16_gap_224"])
def test_map_is_unchanged_without_a_class_token(name):
    options = SMALL if name.startswith("vit") else None
    model = build_classifier(
        make_backbone_config(model_name=name, timm_options=options), first_order=0.3
    )
    feats = model.backbone(torch.randn(2, 3, 64, 64))
    (result,) = model.neck(feats)
    assert torch.equal(result, feats[-1])
    assert model.neck.heat_maps(feats) == {}


def test_gradient_checkpointing_does_not_change_gradients():
    images = torch.randn(2, 3, 56, 56)
    gradients = []
    for recompute in (False, True):
        torch.manual_seed(1)
        model = build_classifier(make_backbone_config(grad_checkpointing=recompute))
        model.loss(images, build_data_samples(0, 2))["loss"].backward()
        gradients.append([weight.grad for weight in model.parameters()])
    assert all(gradient.isfinite().all() for gradient in gradients[0])
    torch.testing.assert_close(*gradients)


def test_patch_with_no_attention_has_a_finite_gradient():
    weights = torch.tensor([[[[0.0, 2.0]]]], requires_grad=True)
    AttentionWeighting()((weights, torch.ones(1, 3, 1, 2)))[0].sum().backward()
    assert weights.grad.isfinite().all()


@torch.no_grad()
def test_attention_recording_is_thread_safe():
    backbone = perturb_weights(TimmFeatures(**make_backbone_config()))
    batches = torch.randn(16, 1, 3, 56, 56)
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(backbone, batches)), list(map(backbone, batches)))


def test_attention_is_recorded_in_timm_export_mode():
    with timm.layers.set_exportable(True):
        backbone = TimmFeatures(**make_backbone_config(timm_options=SMALL | {"exportable": True}))
    assert backbone(torch.randn(1, 3, 28, 28))[0].shape == (1, 1, 2, 2)


def test_onnx_export_supports_a_dynamic_batch(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    backbone = TimmFeatures(**make_backbone_config("plain", out_indices=0))
    model = perturb_weights(torch.nn.Sequential(backbone, AttentionWeighting()))
    path = tmp_path / "model.onnx"
    images = torch.randn(3, 3, 224, 224)
    shapes = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(model, (images[:2],), path, dynamo=True, dynamic_shapes=shapes)
    (result,) = onnxruntime.InferenceSession(path).run(None, {"input": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(result), model(images)[0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        (make_backbone_config(class_attention=False), "class_attention=True"),
        (make_backbone_config(class_attention=False, class_token=True), "class_attention=True"),
        (
            make_backbone_config(model_name="pit_ti_224", timm_options=None),
            "cannot be read from pit",
        ),
    ],
)
def test_transformer_without_readable_attention_is_rejected(backbone, message):
    with pytest.raises(UserError, match=message):
        build_classifier(backbone)
