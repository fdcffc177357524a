"""The examples of docs/other_heads.md."""

from pathlib import Path

import pytest
from helpers import NO_WORKERS, write_images
from manual_examples import read_examples, write_config

from dakb_mm import Predictor
from dakb_mm.apis import evaluate, load_config, train
from dakb_mm.apis.explain import explain
from dakb_mm.apis.export.onnx_export import export_onnx
from dakb_mm.apis.model_card import summarize_model
from dakb_mm.utils.errors import UserError

ARCFACE_CONFIG, RETRIEVAL_CONFIG, RETRIEVAL_SCRIPT = read_examples("other_heads.md")


@pytest.fixture(autouse=True)
def _write_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(Path("photos"), {"train": 8, "val": 2, "test": 5})


def test_arcface_example_learns_and_works_as_a_trained_model():
    write_config("arcface.py", ARCFACE_CONFIG)
    options = {**NO_WORKERS, "train_dataloader.batch_size": 8, "train_cfg.val_interval": 10}
    options["default_hooks.checkpoint.interval"] = 10
    result = train(load_config("arcface.py", image_size=64, options=options))
    assert result.scores[-1].metrics["accuracy/top1"] > 80

    predictor = Predictor("work_dirs/arcface", precision="full")
    assert predictor.describe("photos/val").shape == (6, 2080)
    assert "DualAttention, KernelBilinearPooling" in summarize_model(predictor.record)["Model"][0]
    explanation = explain(predictor, "photos/val/wren/0.png", channels=True)
    assert list(explanation.heat_maps) == ["Spatial gate"] and len(explanation.channels) == 3
    assert explanation.class_activation.shape == (2, 2)
    assert export_onnx(predictor, "model.onnx").top1_match_count == 3

    cfg = load_config("arcface.py", image_size=64, options=options)
    cfg.model.neck[1].solver = "iterative"
    assert evaluate(cfg, result.checkpoint).scores[0].metrics["accuracy/top1"] > 80
    cfg.model.neck[1].gamma = -0.1
    with pytest.raises(UserError, match=r"model\.neck\.1\.gamma was -0\.01"):
        evaluate(cfg, result.checkpoint)


def test_retrieval_example_learns():
    write_config("retrieval.py", RETRIEVAL_CONFIG)
    train(load_config("retrieval.py"))
    variables = {}
    exec(RETRIEVAL_SCRIPT, variables)
    assert variables["recall"] > 0.8
    # An untrained encoder also separates colours, so check that the head has learnt the classes.
    model = variables["model"]
    logits = model.head((model.prototype_vecs,))
    assert (logits.argmax(1).numpy() == variables["gallery_labels"]).mean() > 0.8
    with pytest.raises(UserError):
        Predictor("work_dirs/retrieval")
