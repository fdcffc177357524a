"""Backbones from the hub, from a local directory and under LoRA, from training to export."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
import safetensors.torch
import timm
import torch
from helpers import (
    build_closed_form_config,
    find_changed_weights,
    read_files,
    read_weights,
    run_dakb,
)
from huggingface_hub import errors

from dakb_mm import Predictor
from dakb_mm.apis import evaluate, train
from dakb_mm.models import TimmFeatures
from dakb_mm.models.backbones import pretrained
from dakb_mm.utils.errors import UserError


@pytest.fixture(autouse=True)
def _chdir_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_timm_model(directory):
    """Write a model in timm's format, with a custom depth, mean and std."""
    directory.mkdir(parents=True)
    tensors = timm.create_model("test_vit", depth=2).state_dict()
    safetensors.torch.save_file(tensors, directory / "model.safetensors")
    input_cfg = {"mean": [0.1, 0.2, 0.3], "std": [0.4] * 3, "input_size": [3, 160, 160]}
    config = {"architecture": "test_vit", "model_args": {"depth": 2}, "pretrained_cfg": input_cfg}
    (directory / "config.json").write_text(json.dumps(config | {"num_classes": 1000}))
    return tensors


@pytest.mark.parametrize("use_runner", [True, False], ids=["runner", "estimator"])
@pytest.mark.parametrize("source", ["local-dir", "hf-hub"])
def test_custom_timm_model_trains_and_loads_without_its_source(
    source, use_runner, image_root, tmp_path, monkeypatch
):
    repository = tmp_path / "hub/models--lab--bio.clip"
    directory = repository / "snapshots" / ("a" * 40)
    tensors = write_timm_model(directory)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(directory.name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    name = f"local-dir:{directory}" if source == "local-dir" else "hf-hub:lab/bio.clip"
    options = {"model.backbone.model_name": name, "model.backbone.pretrained": True}
    cfg = build_closed_form_config(image_root, "run", options)
    train(cfg, always_use_runner=use_runner)

    shutil.rmtree(repository)
    network = Predictor("run").network
    assert torch.equal(network.backbone.net.model.pos_embed, tensors["pos_embed"])
    assert network.data_preprocessor.mean.flatten().tolist() == pytest.approx([25.5, 51, 76.5])
    assert evaluate(cfg, "run").scores[0].image_count == 9
    assert run_dakb("export", "run", "--out", "model") == 0
    assert not any(str(tmp_path).encode() in content for content in read_files("model").values())
    assert Predictor("model").predict(image_root / "test") == Predictor("run").predict(
        image_root / "test"
    )


def make_hub_error(cls, status=None):
    error = cls.__new__(cls)
    error.response = SimpleNamespace(status_code=status)
    return error


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (make_hub_error(errors.GatedRepoError), "gated"),
        (make_hub_error(errors.RepositoryNotFoundError), "missing"),
        (make_hub_error(errors.LocalEntryNotFoundError), "unreachable"),
        (make_hub_error(errors.HfHubHTTPError, 503), "unreachable"),
        (KeyError("architecture"), "not stored in timm's format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_hub_error_message_names_the_cause(error, message, monkeypatch):
    def raise_error(_name):
        raise error

    monkeypatch.setattr(pretrained, "load_model_config_from_hf", raise_error)
    with pytest.raises(UserError, match=f"cannot load hf-hub:lab/model: .*{message}"):
        TimmFeatures("hf-hub:lab/model")


def test_lora_keeps_its_base_weights_through_to_export(image_root):
    base = write_timm_model(Path("base"))
    cfg = build_closed_form_config(
        image_root, "run", {"optim_wrapper.optimizer.lr": 0.01}, fine_tune=2
    )
    module = {**cfg.model.backbone, "model_name": "local-dir:base", "pretrained": True}
    cfg.model.backbone = {
        "type": "LoRAModel",
        "module": module,
        "rank": 2,
        "targets": [{"type": "qkv"}],
    }
    train(cfg)
    shutil.rmtree("base")

    stored = read_weights("run")
    block = "backbone.module.net.model.blocks.0.attn.qkv"
    assert torch.equal(stored[f"{block}.original_layer.weight"], base["blocks.0.attn.qkv.weight"])
    assert stored[f"{block}.lora_up.weight"].any()
    assert not find_changed_weights(stored, Predictor("run").network.state_dict())
    for out in ("model/", "model.onnx"):
        assert run_dakb("export", "run", "--out", out) == 0
    assert run_dakb("predict", "model", image_root / "test") == 0
