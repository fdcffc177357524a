import pytest
import torch
import torch.nn.functional as F
from helpers import build_data_samples
from mmpretrain.registry import MODELS

from dakb_mm.apis import load_config


def build_model_from_config(config="pyramid_lstm_resnet50_cub", **overrides):
    options = {"backbone.model_name": "test_resnet", "backbone.pretrained": False, **overrides}
    torch.manual_seed(0)
    cfg = load_config(config, options={f"model.{name}": value for name, value in options.items()})
    return MODELS.build(cfg.model)


def count_parameters(model):
    return sum(weight.numel() for weight in model.parameters())


ABLATION = [
    {"neck.bottom_up": False, "refine": False, "head.lstm": False},
    {"refine": False, "head.lstm": False},
    {"head.lstm": False},
    {"head.gate": False},
    {},
]


def test_each_ablation_step_adds_parameters_except_refinement():
    fpn, path, roi, lstm, gate = (
        count_parameters(build_model_from_config(**row)) for row in ABLATION
    )
    assert fpn < path == roi < lstm < gate


VARIANTS = [
    *ABLATION,
    {
        "backbone.model_name": "vgg11",
        "backbone.timm_options": {"mlp_ratio": 0.01},
        "neck.out_channels": 16,
    },
    {"backbone.model_name": "test_vit"},
    {"backbone.model_name": "test_convnext"},
    {"neck.shortcut": True, "head.shortcut": True},
    {"config": "dakb_zoom_vgg16_cub"},
    {"config": "avgpool_resnet50_cub", "type": "RefinementClassifier"},
]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_trains_on_one_odd_sized_image(variant, autocast):
    model = build_model_from_config(**variant)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = sum(model.loss(torch.randn(1, 3, 75, 101), build_data_samples(7)).values())
    loss.backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("config", ["pyramid_lstm_resnet50_cub", "dakb_zoom_vgg16_cub"])
def test_both_passes_have_equal_weight(config):
    model = build_model_from_config(config).eval()
    images = torch.randn(2, 3, 96, 96)
    torch.nn.init.normal_(model.head.fc.weight)
    views = images, model.compute_refinement(images).view
    first, second = (model.head(model.extract_feat(view)) for view in views)
    assert not torch.allclose(first, second)
    torch.testing.assert_close(model(images), (first + second) / 2)
    scores = torch.stack([sample.pred_score for sample in model(images, mode="predict")])
    torch.testing.assert_close(scores, ((first + second) / 2).softmax(1))
    expected = sum(F.cross_entropy(logits, torch.tensor([3, 9])) for logits in (first, second)) / 2
    torch.testing.assert_close(
        model(images, build_data_samples(3, 9), mode="loss")["loss"], expected
    )


def test_prediction_is_independent_of_the_batch():
    model = build_model_from_config().double().eval()
    images = torch.randn(4, 3, 90, 120).double()
    images[1] = 0
    images[2] *= 50
    unbatched = torch.cat([model(image[None]) for image in images])
    torch.testing.assert_close(model(images), unbatched)


STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def test_parameter_names_are_pinned():
    """Stored checkpoints depend on them."""
    suffixes = ("weight", "bias")
    levels = range(3)
    assert [
        name for name in build_model_from_config().state_dict() if not name.startswith("backbone.")
    ] == [
        *(
            f"neck.top_down.{blocks}_blocks.{level}.0.{suffix}"
            for blocks in ("inner", "layer")
            for level in levels
            for suffix in suffixes
        ),
        *(f"neck.gates.{level}.{layer}.weight" for level in levels for layer in (0, 2)),
        *(f"head.norms.{level}.{name}" for level in levels for name in (*suffixes, *STATISTICS)),
        *(f"head.lstm.{suffix}_{source}" for suffix in suffixes for source in ("ih", "hh")),
        *(f"head.{layer}.{suffix}" for layer in ("gate", "fc") for suffix in suffixes),
    ]


def test_erasing_is_random_and_limited_to_training():
    model = build_model_from_config(suppression=1.0)
    images = torch.randn(1, 3, 96, 96).repeat(40, 1, 1, 1)
    assert not model.eval().compute_refinement(images).erased.any()
    assert 8 < model.train().compute_refinement(images).erased.flatten(1).any(1).sum() < 32


def test_rois_do_not_depend_on_the_untrained_neck():
    model = build_model_from_config().eval()
    images = torch.randn(2, 3, 96, 96)
    before = model.compute_refinement(images).rois
    for weight in model.neck.parameters():
        torch.nn.init.normal_(weight)
    assert torch.equal(model.compute_refinement(images).rois, before)
