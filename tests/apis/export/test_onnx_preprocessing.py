import numpy as np
import onnx
import pytest
from PIL import Image

from dakb_mm.apis.export.onnx_preprocessing import prepend_preprocessing
from dakb_mm.datasets.transforms import Preprocessing

IDENTITY_MODEL = """<ir_version: 8, opset_import: ["" : 18]>
same (float[batch, 3, h, w] images) => (float[batch, 3, h, w] out) {out = Identity(images)}
"""
PIPELINES = {
    "resize": [
        {"type": "Resize", "scale": (40, 32), "interpolation": "bicubic", "backend": "pillow"}
    ],
    "crop": [
        {"type": "CropBottom", "pixels": 20},
        {"type": "ResizeEdge", "scale": 37, "backend": "pillow"},
        {"type": "CenterCrop", "crop_size": 32},
    ],
    "OpenCV": [{"type": "ResizeEdge", "scale": 36}, {"type": "CenterCrop", "crop_size": (32, 30)}],
}


@pytest.mark.parametrize("name", PIPELINES)
def test_graph_matches_the_pipeline_at_any_image_size(name, run_onnx):
    preprocessing = Preprocessing([{"type": "LoadImageFromFile"}, *PIPELINES[name]], "draft")
    model = onnx.parser.parse_model(IDENTITY_MODEL)
    prepend_preprocessing(model, preprocessing)
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (9, 9, 3), dtype=np.uint8))
    sizes = ((50, 45), (28, 61), (333, 170), (701, 1003))
    images = [np.array(noise.resize(size)) for size in sizes]
    outputs = run_onnx(model.SerializeToString(), [np.stack([image, image]) for image in images])
    for image, (crops,) in zip(images, outputs, strict=True):
        difference = np.abs(crops[1] - preprocessing.pixels(image).flip(0).numpy())
        assert difference.max() <= 2, image.shape
        assert difference.mean() < 0.3, image.shape
