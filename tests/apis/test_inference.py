"""The inference graph, through every interface that runs it."""

import copy
import pickle
from typing import NamedTuple

import mmpretrain
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import write_image
from mmpretrain.models import ImageClassifier, LinearClsHead
from PIL import Image

from dakb_mm import PhotoClassifier, Predictor
from dakb_mm.apis.closed_form import get_ood_detector
from dakb_mm.apis.explain import explain
from dakb_mm.apis.export import onnx_client
from dakb_mm.features.batching import normalize_crops
from dakb_mm.models import contract
from dakb_mm.models.inference import InferenceModel


class Case(NamedTuple):
    """A model in float32, with images and their expected outputs."""

    predictor: Predictor
    work_dir: str
    onnx_path: str
    paths: list[str]
    crops: list[torch.Tensor]
    probabilities: np.ndarray
    ood_flags: list[bool | None]


@pytest.fixture(scope="module")
def paths(joined_run, tmp_path_factory):
    """Three training images, then a large greyscale image with alpha, and a blank one."""
    directory = tmp_path_factory.mktemp("queries")
    large = directory / "large.png"
    Image.open(write_image(large)).resize((300, 200)).convert("LA").save(large)
    blank = directory / "blank.png"
    Image.new("RGB", (40, 36), "white").save(blank)
    return list(map(str, [*sorted(joined_run.parent.glob("images/*/0.png")), large, blank]))


@pytest.fixture(scope="module", params=["joined_run", "calibrated_run", "calibrated_pyramid_run"])
def case(request, paths, get_onnx_path):
    """The expected outputs come from MMPretrain's ``forward``, and not from the graph."""
    work_dir = request.getfixturevalue(request.param)
    predictor = Predictor(work_dir, "cpu", precision="full")
    crops = [predictor.preprocessing.pixels(path) for path in paths]
    with torch.no_grad():
        inputs = normalize_crops(predictor.network, crops)
        logits = predictor.network(inputs)
        embeddings = contract.extract_pass_embeddings(predictor.network, inputs).mean(1)
    temperature = 0.4
    ood_flags = [None] * len(paths)
    if request.param == "joined_run":
        temperature = 1
        detector = get_ood_detector(predictor.record.evaluation)
        ood_flags = detector.is_ood(embeddings, logits).tolist()
        assert ood_flags[-1] and not all(ood_flags)
    probabilities = (logits / temperature).softmax(1).numpy()
    return Case(
        predictor, work_dir, get_onnx_path(work_dir), paths, crops, probabilities, ood_flags
    )


def get_outputs(predictions, classes):
    probabilities = [[prediction.top[name] for name in classes] for prediction in predictions]
    return probabilities, [prediction.unfamiliar for prediction in predictions]


def run_predictor(case):
    return get_outputs(case.predictor.predict(case.paths), case.predictor.classes)


def run_explain(case):
    predictions = [explain(case.predictor, path).prediction for path in case.paths]
    return get_outputs(predictions, case.predictor.classes)


def run_estimator(case):
    estimator = PhotoClassifier.load(case.work_dir, "cpu", precision="full")
    has_detector = estimator.inference_model_.ood_detector is not None
    ood_flags = estimator.is_unfamiliar(case.paths).tolist() if has_detector else None
    return estimator.predict_proba(case.paths), ood_flags or [None] * len(case.paths)


def run_onnx(case):
    session = onnxruntime.InferenceSession(case.onnx_path)
    probabilities = []
    ood_flags = []
    for path in case.paths:
        by_class, is_ood = onnx_client.classify(session, onnx_client.read_photo(session, path))
        probabilities.append([by_class[name] for name in case.predictor.classes])
        ood_flags.append(is_ood)
    return probabilities, ood_flags


def load_with_get_model(work_dir):
    model = mmpretrain.get_model(str(work_dir / "config.py"), pretrained=str(work_dir))
    contract.set_frozen_precision(model, None)
    return model


@torch.no_grad()
def run_test_step(model, crops):
    samples = model.test_step({"inputs": torch.stack(crops)})
    return torch.stack([sample.pred_score for sample in samples])


def run_get_model(case):
    return run_test_step(load_with_get_model(case.work_dir), case.crops), None


def run_inferencer(case):
    inferencer = mmpretrain.ImageClassificationInferencer(
        str(case.work_dir / "config.py"), pretrained=str(case.predictor.path), device="cpu"
    )
    contract.set_frozen_precision(inferencer.model, None)
    results = inferencer(case.paths)
    expected_classes = [case.predictor.classes[label] for label in case.probabilities.argmax(1)]
    assert [result["pred_class"] for result in results] == expected_classes
    return [result["pred_scores"] for result in results], None


@pytest.mark.parametrize(
    ("run_interface", "tolerance"),
    [
        pytest.param(run_predictor, 1e-5, id="Predictor"),
        pytest.param(run_estimator, 1e-5, id="estimator"),
        pytest.param(run_explain, 1e-5, id="explain"),
        # Its resize can round a pixel differently from Pillow's.
        pytest.param(run_onnx, 2e-3, id="ONNX"),
        pytest.param(run_get_model, 1e-5, id="get_model"),
        pytest.param(run_inferencer, 1e-5, id="inferencer"),
    ],
)
def test_all_interfaces_agree(case, run_interface, tolerance):
    probabilities, ood_flags = run_interface(case)
    np.testing.assert_allclose(probabilities, case.probabilities, atol=tolerance)
    if ood_flags is not None:  # MMPretrain's interfaces have no OOD output.
        assert ood_flags == case.ood_flags


@pytest.mark.parametrize(
    "copy_model",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))],
    ids=["deepcopy", "pickle"],
)
def test_copy_of_get_model_result_is_calibrated_and_independent(case, copy_model):
    model = load_with_get_model(case.work_dir)
    copied = copy_model(model)
    model.head.fc.weight.data.zero_()
    np.testing.assert_allclose(run_test_step(copied, case.crops), case.probabilities, atol=1e-5)


@pytest.mark.parametrize("case", ["calibrated_run", "joined_run"], indirect=True)
@torch.no_grad()
def test_get_model_result_predicts_in_float16(case):
    model = load_with_get_model(case.work_dir)
    inputs = normalize_crops(model, case.crops)
    samples = model.half()(inputs.half(), mode="predict")
    probabilities = torch.stack([sample.pred_score for sample in samples]).float()
    np.testing.assert_allclose(probabilities, case.probabilities, atol=0.05)


def test_frozen_precision_reaches_the_backbone(dakb_run):
    predictor = Predictor(dakb_run, "cpu", precision="full")
    image = np.random.default_rng(0).integers(0, 255, (32, 32, 3), dtype=np.uint8)
    float32_logits = predictor.compute_logits(image)
    contract.set_frozen_precision(predictor.network, torch.bfloat16)
    assert contract.get_frozen_precision(predictor.network) == "bfloat16"
    assert not torch.equal(predictor.compute_logits(image), float32_logits)


class CustomForwardHead(LinearClsHead):
    def forward(self, feats):
        return super().forward(feats).tanh()


class CustomPredictHead(LinearClsHead):
    def predict(self, feats, data_samples=None):
        samples = super().predict(feats, data_samples)
        return [sample.set_gt_label(0) for sample in samples]


@pytest.mark.parametrize("head_cls", [LinearClsHead, CustomForwardHead, CustomPredictHead])
@torch.no_grad()
def test_upstream_classifier_keeps_its_heads_methods_and_is_calibrated(head_cls):
    network = ImageClassifier(
        backbone={"type": "LeNet5"},
        neck={"type": "GlobalAveragePooling"},
        head=head_cls(num_classes=3, in_channels=120),
    ).eval()
    images = torch.randn(2, 1, 40, 40)
    graph = InferenceModel(network, temperature=0.1)
    logits = network(images)
    torch.testing.assert_close(graph(images).logits, logits)
    mean_logits = (logits + network(images.flip(-1))) / 2
    torch.testing.assert_close(
        graph(images, flip=True).probabilities, (mean_logits / 0.1).softmax(1)
    )

    graph.bind_to_network()
    graph.bind_to_network()  # The temperature must still be applied only once.
    samples = network(images, mode="predict")
    probabilities = torch.stack([sample.pred_score for sample in samples])
    torch.testing.assert_close(probabilities, (logits / 0.1).softmax(1))
    assert ("gt_label" in samples[0]) == (head_cls is CustomPredictHead)
