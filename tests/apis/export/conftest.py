import sys

import onnxruntime
import pytest


@pytest.fixture(params=["onnxruntime", "openvino"])
def run_onnx(request, monkeypatch):
    """A function from an ONNX file's bytes and some batches to each batch's outputs."""

    def run_in_onnxruntime(content, batches):
        session = onnxruntime.InferenceSession(content)
        return [session.run(None, {"photos": images}) for images in batches]

    def run_in_openvino(content, batches):
        core = openvino.Core()
        config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        model = core.compile_model(core.read_model(content), "CPU", config)
        return [model(images).to_tuple() for images in batches]

    if request.param == "onnxruntime":
        return run_in_onnxruntime
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # This disables its telemetry.
    openvino = pytest.importorskip("openvino")
    return run_in_openvino
