import json
import re
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import HOSTILE_CLASSES, REPOSITORY, build_tiny_config, run_dakb, write_images
from PIL import Image

from dakb_mm import Predictor
from dakb_mm.apis import train
from dakb_mm.apis.export import onnx_client
from dakb_mm.apis.export.onnx_export import export_onnx
from dakb_mm.images import decode_image
from dakb_mm.utils.errors import UserError


@pytest.mark.parametrize(
    ("kwargs", "tolerance"), [({}, 2e-3), ({"int8": True}, 0.01)], ids=["float32", "int8"]
)
def test_batch_matches_predictor_in_each_runtime(
    joined_run, get_onnx_path, run_onnx, kwargs, tolerance
):
    paths = sorted(joined_run.parent.glob("images/*/[01].png"))
    images = np.stack([decode_image(path) for path in paths])
    images[-1] = 255
    content = get_onnx_path(joined_run, **kwargs).read_bytes()
    probabilities, ood_flags = run_onnx(content, [images])[0]
    predictor = Predictor(joined_run, precision="full")
    predictions = predictor.predict(images)
    expected = [[prediction.top[name] for name in predictor.classes] for prediction in predictions]
    np.testing.assert_allclose(probabilities, expected, atol=tolerance)
    assert ood_flags.tolist() == [prediction.unfamiliar for prediction in predictions]
    assert ood_flags[-1] and not ood_flags.all()


def test_file_is_portable_and_holds_no_local_path(joined_run, get_onnx_path):
    content = get_onnx_path(joined_run).read_bytes()
    for path in (joined_run.parent.parent, REPOSITORY, sys.prefix, "site-packages", '.py", line'):
        assert str(path).encode() not in content
    graph = onnx.load_from_string(content).graph
    assert [output.name for output in graph.output] == ["probabilities", "unfamiliar"]
    assert "Resize" not in {node.op_type for node in graph.node}
    # Every product of constants is folded, such as the resize of the position embedding.
    constants = {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if constants.issuperset(node.input):
            assert node.op_type != "MatMul"
            constants.update(node.output)


def test_int8_shrinks_the_file(joined_run, get_onnx_path):
    float32_size = get_onnx_path(joined_run).stat().st_size
    assert get_onnx_path(joined_run, int8=True).stat().st_size < 0.4 * float32_size


def test_check_reports_mismatching_images(
    calibrated_run, cached_trace, tmp_path, monkeypatch, capsys
):
    image_directory = write_images(tmp_path / "images", {"": 1})
    Image.fromarray(np.full((40, 40), 40000, np.uint16)).save(image_directory / "16_bit.png")
    read_photo = onnx_client.read_photo

    def read_wrong_image(session, path):
        return read_photo(session, path.replace("gull", "wren"))

    monkeypatch.setattr(onnx_client, "read_photo", read_wrong_image)
    arguments = ["--out", tmp_path / "model.onnx", "--check-on", image_directory]
    with cached_trace(calibrated_run):
        assert run_dakb("export", calibrated_run, *arguments) == 0
    output = capsys.readouterr()
    assert "on 2 of 4 images" in output.out
    assert re.findall(r"images/(\S+): ", output.err) == ["16_bit.png", "gull/0.png"]


@pytest.mark.parametrize("fixture_name", ["calibrated_run", "calibrated_pyramid_run"])
def test_crops_file_describes_its_input_and_takes_any_batch_size(
    fixture_name, request, cached_trace, tmp_path
):
    work_dir = request.getfixturevalue(fixture_name)
    predictor = Predictor(work_dir, precision="full")
    with cached_trace(work_dir):
        check = export_onnx(predictor, tmp_path / "model.onnx", crops=True)
    assert check.top1_match_count == check.image_count
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    classes = json.loads(metadata["classes"])
    preprocessing = json.loads(metadata["preprocessing"])
    assert classes == list(HOSTILE_CLASSES)
    assert [step["type"] for step in preprocessing["steps"]] == ["ResizeEdge", "CenterCrop"]
    side = preprocessing["height"]
    images = np.random.default_rng(0).integers(0, 255, (5, side, side, 3), dtype=np.uint8)
    images[1] = 0
    predictions = predictor.predict(images)
    expected = [[prediction.top[name] for name in classes] for prediction in predictions]
    for batch_size in (1, 2, 5):
        inputs = {"images": images[:batch_size].transpose(0, 3, 1, 2).astype(np.float32)}
        np.testing.assert_allclose(session.run(None, inputs)[0], expected[:batch_size], atol=5e-3)


def test_unsupported_matrix_power_is_explained(dakb_run, tmp_path):
    predictor = Predictor(dakb_run)
    predictor.network.head.pooling["alpha"] = 0.2
    with pytest.raises(UserError, match="eigendecomposition, which ONNX lacks"):
        export_onnx(predictor, tmp_path / "model.onnx")


def test_failed_check_keeps_the_existing_file(
    calibrated_run, get_onnx_path, cached_trace, tmp_path
):
    get_onnx_path(calibrated_run)  # This caches the trace of the original weights.
    predictor = Predictor(calibrated_run)
    predictor.network.head.fc.weight.data.neg_()
    (tmp_path / "model.onnx").write_text("earlier")
    with cached_trace(calibrated_run), pytest.raises(UserError, match="not exported"):
        export_onnx(predictor, tmp_path / "model.onnx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


HEAD = {"_delete_": True, "num_classes": None, "standardize": False}
MODEL_OPTIONS = {
    "ViT": {
        "model.head.alpha": 0.3,
        "model.backbone.model_name": "test_vit",
        "model.backbone.class_token": True,
        "model.head.first_order": 0.5,
    },
    "BilinearHead": {"model.head": {**HEAD, "type": "BilinearHead", "method": "improved"}},
    "CompactBilinearHead": {
        "model.head": {**HEAD, "type": "CompactBilinearHead", "sketch_size": 64}
    },
}


@pytest.mark.parametrize("name", MODEL_OPTIONS)
def test_other_architectures_export(name, image_root, tmp_path):
    options = {"train_cfg.max_epochs": 1, **MODEL_OPTIONS[name]}
    predictor = Predictor(train(build_tiny_config(image_root, tmp_path, options)).checkpoint)
    assert export_onnx(predictor, tmp_path / "model.onnx").max_difference < 1e-3
