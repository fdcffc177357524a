from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import TINY_DEFAULT, find_changed_weights, read_weights, run_dakb

from dakb_mm import Predictor
from dakb_mm.apis import evaluate, load_config, train
from dakb_mm.apis.explain import explain
from dakb_mm.features.batching import normalize_crops
from dakb_mm.models import contract
from dakb_mm.utils.errors import UserError


@pytest.fixture(autouse=True)
def _chdir_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_default_config(data_root, work_dir, options=None, **overrides):
    kwargs = {"data_root": data_root, "work_dir": work_dir, "image_size": 32, **overrides}
    return load_config("dakb_best_own", options=TINY_DEFAULT | (options or {}), **kwargs)


def test_descriptor_concatenates_the_branches_in_a_pinned_order():
    config = load_default_config(None, None, {"model.head.num_classes": 3}).model
    joined = contract.build_model(config).eval()
    crops = list(torch.randint(256, (2, 3, 32, 32)))
    branch_descriptors = []
    for name, branch in config.branches.items():
        branch.head.num_classes = 3
        single_branch = contract.build_model({"type": "FineGrainedClassifier", **branch}).eval()
        single_branch.backbone.load_state_dict(joined.backbone[name].state_dict())
        branch_descriptors.append(
            single_branch.extract_feat(normalize_crops(single_branch, crops), "pre_logits")
        )
    branch_descriptors.append(
        F.normalize(single_branch.backbone(normalize_crops(single_branch, crops))[0].flatten(1))
    )
    descriptors = joined.extract_feat(normalize_crops(joined, crops), "pre_logits")
    torch.testing.assert_close(
        descriptors, torch.cat(branch_descriptors, 1) / 3**0.5, atol=1e-4, rtol=0
    )
    names = [name for name in joined.state_dict() if not name.startswith("backbone.")]
    assert names == [
        *(
            f"head.poolings.{branch_name}.reduction.{key}"
            for branch_name in config.branches
            for key in ("weight", "is_fitted")
        ),
        *(f"head.fc.{key}" for key in ("weight", "bias", "gain", "centre", "steps")),
        *("head.fc.name_vectors", "head.fc.name_gain"),
    ]
    assert "backbone.siglip.net.pool.latent" in joined.state_dict()
    corner = joined.head.poolings["siglip"].reduction.weight[0, :2].flatten().tolist()
    assert corner == pytest.approx([0.2992, -0.0175], abs=1e-4)


def test_default_config_trains_explains_reports_and_exports(
    image_root, encoded_class_names, capsys
):
    result = train(load_default_config(image_root, "run"), always_use_runner=False)
    assert "frozen passes in" in capsys.readouterr().out and any(
        "names" in note for note in result.notes
    )
    train(load_default_config(image_root, "run"), always_use_runner=False)
    assert encoded_class_names == ["finch", "gull", "wren"]
    assert evaluate(load_default_config(image_root, "run"), "run").scores[0].image_count == 9
    model = Predictor("run")
    image_path = image_root / "test/wren/0.png"
    explanation = explain(model, image_path, channels=True)
    assert list(explanation.heat_maps) == [
        f"Attention weights, {name}" for name in ("dinov2", "siglip")
    ]
    assert explanation.class_activation.shape == (4, 4)
    assert explanation.prediction.top == pytest.approx(model.predict(image_path)[0].top, abs=1e-4)
    assert run_dakb("report", "run", "--out", "report.html") == 0
    assert run_dakb("export", "run", "--out", "model") == 0
    assert Predictor("model").predict(image_path) == model.predict(image_path)
    assert "siglip" in Path("model/README.md").read_text(encoding="utf-8")


def test_zero_shot_prior_can_be_disabled(image_root, encoded_class_names):
    train(
        load_default_config(image_root, "run", {"train_cfg.use_names": False}),
        always_use_runner=False,
    )
    assert not encoded_class_names and not read_weights("run")["head.fc.name_gain"].any()


def test_fine_tuning_trains_both_backbones(image_root, encoded_class_names):
    train(load_default_config(image_root, "run", fine_tune=1))
    changed_keys = find_changed_weights(read_weights("run/epoch_1.pth"), read_weights("run"))
    for name in ("dinov2", "siglip"):
        assert f"backbone.{name}.net.model.blocks.0.attn.qkv.weight" in changed_keys
    assert len(changed_keys) > 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model.backbone.int8": False}, r"give model\.branches\.dinov2\.backbone\.int8 or"),
        ({"model.branches.siglip.hed.alpha": 1}, r"did you mean model\.branches\.siglip\.head"),
        ({"model.branches.siglip.head": None}, "ends in a map"),
    ],
)
def test_invalid_config_error_suggests_a_fix(options, message):
    with pytest.raises(UserError, match=message):
        contract.build_model(
            load_default_config(None, None, {"model.head.num_classes": 2} | options).model
        )
