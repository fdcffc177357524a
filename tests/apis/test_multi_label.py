"""The examples of docs/multi_label.md, and each interface on the models that they train."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import mmpretrain
import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from helpers import CLASSES, build_data_samples, build_tiny_config, run_dakb
from manual_examples import read_examples, write_config, write_multi_label_data
from mmpretrain.datasets import MultiLabelDataset
from sklearn.metrics import average_precision_score

from dakb_mm import Predictor
from dakb_mm.apis import evaluate, load_config, train
from dakb_mm.apis.explain import explain
from dakb_mm.apis.export.onnx_client import classify, read_photo
from dakb_mm.apis.export.onnx_export import export_onnx
from dakb_mm.apis.testing import score_model
from dakb_mm.checkpoints import read_checkpoint
from dakb_mm.evaluation.functional.calibration import Calibration
from dakb_mm.evaluation.multi_label import is_multi_label_config
from dakb_mm.models import KernelBilinearHead
from dakb_mm.utils.errors import UserError

UPSTREAM_HEAD_CONFIG, OUR_HEAD_CONFIG, PREDICTION_SCRIPT = read_examples("multi_label.md")
SIGMOID_LOSS = {"type": "CrossEntropyLoss", "use_sigmoid": True}
# It has the first two labels.
IMAGE = "photos/images/35.jpg"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("multi_label")
    write_multi_label_data(directory / "photos")
    write_config(directory / "tags.py", UPSTREAM_HEAD_CONFIG)
    write_config(directory / "our_head.py", OUR_HEAD_CONFIG)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        yield directory


@pytest.fixture(scope="module", params=["tags", "our_head"])
def work_dir(request, directory):
    options = {"train_cfg.val_interval": 10, "default_hooks.checkpoint.interval": 10}
    if request.param == "our_head":
        options["model.head.reduced_channels"] = 16
    train(load_config(f"{request.param}.py", options={**options, "precision": "full"}))
    return Path("work_dirs", request.param)


@pytest.fixture(scope="module")
def predictor(work_dir):
    return Predictor(work_dir, precision="full")


@pytest.fixture
def expected(predictor):
    """The probability of each class on ``IMAGE``, in float64."""
    logits = predictor.compute_logits(IMAGE)[0].double().numpy()
    probabilities = 1 / (1 + np.exp(-logits))
    return pytest.approx(dict(zip(CLASSES, probabilities, strict=True)), abs=0.02)


def test_annotation_example_is_readable(tmp_path):
    (tmp_path / "train.json").write_text(read_examples("multi_label.md", "json")[0])
    dataset = MultiLabelDataset("train.json", data_root=str(tmp_path))
    assert [dataset.get_cat_ids(index) for index in range(3)] == [[0, 2], [1], []]


def test_example_learns_and_every_score_agrees(predictor, work_dir):
    (stored,) = predictor.record.evaluation.scores
    assert stored.metrics["multi-label/mAP"] > 85  # Half of the images have each label.
    scored = score_model(predictor)
    assert scored.score.metrics == pytest.approx(stored.metrics)
    mean_ap = 100 * average_precision_score(scored.labels, scored.logits)
    assert scored.score.metrics["multi-label/mAP"] == pytest.approx(mean_ap)
    assert "mAP" in scored.score.format_line()
    (with_config,) = evaluate(load_config(work_dir / "config.py"), work_dir).scores
    assert with_config.metrics == pytest.approx(stored.metrics)


def test_predictor_gives_sigmoids(predictor, work_dir, expected):
    assert predictor.predict(IMAGE)[0].top == expected
    assert "multi-label" in predictor.warnings[-1]
    variables = {}
    exec(PREDICTION_SCRIPT.replace("work_dirs/tags", work_dir.as_posix()), variables)
    assert variables["labels"] == ["finch"]


def test_predict_command_writes_every_class(work_dir, expected, capsys, monkeypatch):
    monkeypatch.setattr("dakb_cli.inference._DEFAULT_TOP_K", 1)
    assert run_dakb("predict", work_dir, IMAGE) == 0
    assert capsys.readouterr().out.count("%") == 3
    assert run_dakb("predict", work_dir, IMAGE, "--out", work_dir / "out.json") == 0
    (row,) = json.loads((work_dir / "out.json").read_text())
    assert {entry["class"]: entry["probability"] for entry in row["top"]} == expected
    assert run_dakb("predict", work_dir, IMAGE, "--out", work_dir / "out.csv") == 0
    (row,) = csv.DictReader((work_dir / "out.csv").read_text(encoding="utf-8-sig").splitlines())
    assert {row[f"class_{rank}"]: float(row[f"probability_{rank}"]) for rank in "123"} == expected


def test_explanation_has_a_map_for_each_predicted_label(predictor, expected):
    explanation = explain(predictor, IMAGE)
    assert explanation.prediction.top == expected
    second_label = list(explanation.prediction.top)[1]
    assert list(explanation.heat_maps) == [f"Evidence for {second_label}", "Spatial gate"]


def test_inferencer_gives_sigmoids(predictor, work_dir, expected):
    config = str(work_dir / "config.py")
    inferencer = mmpretrain.ImageClassificationInferencer(config, str(predictor.path))
    (sample,) = inferencer(IMAGE, return_datasamples=True)
    assert dict(zip(CLASSES, sample.pred_score.tolist(), strict=True)) == expected
    assert sample.pred_label.tolist() == [0, 1]


def test_onnx_file_gives_sigmoids(predictor, expected):
    export_onnx(predictor, "model.onnx", [IMAGE])
    session = onnxruntime.InferenceSession("model.onnx")
    assert session.get_modelmeta().custom_metadata_map["multi_label"] == "true"
    assert classify(session, read_photo(session, IMAGE))[0] == expected


@pytest.mark.parametrize(
    "arguments",
    [
        ("predict", IMAGE, "--accept", "0.9"),
        ("predict", IMAGE, "--sort-into", "output"),
        ("report", "--out", "output.html"),
    ],
)
def test_single_label_commands_refuse(work_dir, arguments, capsys):
    assert run_dakb(arguments[0], work_dir, *arguments[1:]) == 1
    assert "needs one label for each image" in capsys.readouterr().err.splitlines()[-1]
    assert not list(Path().glob("output*"))


def test_stored_softmax_temperature_is_ignored(predictor, expected, tmp_path):
    checkpoint = read_checkpoint(predictor.path)
    evaluation = replace(checkpoint.record.evaluation, calibration=Calibration(5.0, 500, 1.0, 9.0))
    record = replace(checkpoint.record, evaluation=evaluation)
    replace(checkpoint, record=record, path=str(tmp_path / "model.pth")).write()
    stored = Predictor(tmp_path / "model.pth")
    assert stored.predict(IMAGE)[0].top == expected
    assert "uncalibrated" in stored.warnings[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model.head.type": "LinearClsHead"}, "the head predicts one label"),
        ({"val_evaluator": [{"type": "Accuracy"}]}, "set val_evaluator="),
    ],
)
def test_training_refuses_single_label_settings(directory, options, message):
    with pytest.raises(UserError, match=message):
        train(load_config("tags.py", work_dir="refused", options=options))
    assert not Path("refused").exists()


def test_sigmoid_loss_on_single_label_data_keeps_top1(image_root, tmp_path):
    options = {"model.head.loss": SIGMOID_LOSS, "model.head.reduced_channels": 8}
    result = train(build_tiny_config(image_root, tmp_path, options))
    predictor = Predictor(tmp_path, precision="full")
    assert predictor.record.evaluation.calibration is None
    metrics = score_model(predictor).score.metrics
    assert metrics.pop("multi-label/mAP") > 0
    for name, value in result.scores[-1].metrics.items():
        assert metrics[name] == pytest.approx(value)


@pytest.mark.parametrize(
    ("loss", "is_multi_label"),
    [
        (SIGMOID_LOSS, True),
        ({"type": "FocalLoss"}, True),
        ({"type": "AsymmetricLoss"}, True),
        ({"type": "LabelSmoothLoss", "label_smooth_val": 0.1, "mode": "multi_label"}, True),
        ({"type": "LabelSmoothLoss", "label_smooth_val": 0.1}, False),
        (None, False),
    ],
)
def test_loss_determines_whether_a_head_is_multi_label(loss, is_multi_label):
    assert KernelBilinearHead(3, 6, loss=loss).is_multi_label == is_multi_label
    config = {"head": {"type": "KernelBilinearHead", "loss": loss}}
    assert is_multi_label_config(config) == is_multi_label


def test_sigmoid_head_starts_at_the_prior_and_takes_label_lists():
    head = KernelBilinearHead(4, 6, loss=SIGMOID_LOSS)
    head.init_weights()
    loss = head.loss((torch.rand(2, 6, 3, 3),), build_data_samples([0, 3], []))["loss"]
    targets = torch.tensor([[1.0, 0, 0, 1], [0, 0, 0, 0]])
    expected = F.binary_cross_entropy(torch.full((2, 4), 0.25), targets, reduction="sum") / 2
    torch.testing.assert_close(loss, expected)
