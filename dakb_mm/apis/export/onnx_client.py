"""Calls a dakb_mm ONNX file. It needs only onnxruntime, NumPy and Pillow."""

import io
import json

import numpy as np
from onnxruntime import InferenceSession
from PIL import Image, ImageCms, ImageOps


def read_photo(session: InferenceSession, path: str) -> np.ndarray:
    """Decode to (H, W, 3) uint8 sRGB, EXIF-transposed and composited on white."""
    with Image.open(path) as file:
        if file.mode.startswith(("I", "F")) or ";16" in str(file.tile):
            raise ValueError("the image has over 8 bits per channel: save it with 8")
        image = ImageOps.exif_transpose(file)
    profile = image.info.get("icc_profile")
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert(mode)
    preprocessing = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    if profile and preprocessing["decoding"].endswith("srgb"):
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB").apply(image)
    return np.asarray(image.convert("RGB"))


def classify(session: InferenceSession, image: np.ndarray) -> tuple[dict[str, float], bool | None]:
    """Return each class's probability, and the OOD flag or None if the model has no detector."""
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    probabilities, *ood_flags = session.run(None, {session.get_inputs()[0].name: image[None]})
    is_ood = bool(ood_flags[0][0]) if ood_flags else None
    return dict(zip(classes, probabilities[0].tolist(), strict=True)), is_ood
