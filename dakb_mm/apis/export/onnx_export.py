"""Exports the inference graph to ONNX, and validates the file in onnxruntime."""

import copy
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageCms
from torch import Tensor, nn
from tqdm import tqdm

from ...checkpoints.schema import encode_calibration
from ...images import ImageSource
from ...models import contract
from ...models.inference import InferenceModel
from ...utils.errors import UserError
from ...utils.extras import require_extra
from ...utils.files import write_atomically
from ...version import __version__
from ..predictor import Prediction, Predictor

if TYPE_CHECKING:
    from onnx import ModelProto
    from onnxruntime import InferenceSession

# The size limit of a protocol buffer.
_MAX_BYTES = 2 * 10**9
_OPSET = 18
# The maximum difference in a probability. Quantising a ViT's weights alone changes some by 0.01.
_TOLERANCE = 0.01
_INT8_TOLERANCE = 0.05
# Rounding can change a refinement model's choice of ROI, so this fraction of images may differ.
_MAX_FAILURE_FRACTION = 0.01
_DECODING_ERRORS = (OSError, ValueError, ImageCms.PyCMSError, Image.DecompressionBombError)
_SYNTHETIC_IMAGE_SIZES = ((300, 400), (400, 300), (350, 350))


@dataclass
class ExportCheck:
    """The result of comparing an ONNX file's predictions with ``Predictor``'s.

    Attributes:
        image_count: The number of images in the check.
        top1_match_count: How many of them get the same class.
        max_difference: The largest absolute difference in a probability.
        mismatches: A line for each image that the client cannot decode, or that gets another
            class, another OOD flag or a probability beyond the tolerance.
    """

    image_count: int
    top1_match_count: int = 0
    max_difference: float = 0.0
    mismatches: list[str] = field(default_factory=list)


class _ExportedModel(nn.Module):
    """Wraps the inference graph, to take ``(B, 3, H, W)`` RGB crops on a scale of 0 to 255."""

    def __init__(self, graph: InferenceModel) -> None:
        super().__init__()
        # A submodule named "graph" would collide with the attribute of torch.fx.GraphModule.
        self.model = graph
        self.output_names = ["probabilities"]
        if graph.ood_detector:
            self.output_names.append("unfamiliar")

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        inputs = self.model.network.data_preprocessor({"inputs": images.flip(1)})["inputs"]
        output = self.model(inputs)
        if output.is_ood is None:
            return (output.probabilities,)
        return output.probabilities, output.is_ood


def export_onnx(
    predictor: Predictor,
    path: str | Path,
    images: Sequence[str] = (),
    crops: bool = False,
    int8: bool = False,
) -> ExportCheck:
    """Write a model as an ONNX file with a dynamic batch size, if it agrees with PyTorch.

    Args:
        predictor: The model.
        path: The ``.onnx`` file. It is left unchanged if the check fails.
        images: The paths of the images to check on. The default is three synthetic images.
        crops: The file takes preprocessed ``(B, 3, H, W)`` crops, and not ``(B, H, W, 3)`` images.
        int8: Quantise the weights.

    Returns:
        The result of the check.
    """
    require_extra("export", "exporting")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime would send usage data.
    from .onnx_preprocessing import prepend_preprocessing
    from .onnx_quantization import quantize_weights

    graph = _prepare_graph(predictor.inference_model)
    synthetic_images = _generate_images()
    examples = [predictor.preprocessing.crop(image).pixels for image in synthetic_images]
    if len({example.shape for example in examples}) > 1:
        raise UserError("cannot export: the test pipeline must crop or resize to one size")
    with (
        write_atomically(path, (".onnx",)) as temporary_path,
        tempfile.TemporaryDirectory() as directory,
    ):
        inputs = torch.stack(examples[:2]).flip(1).float()
        model = _optimize(_trace(_ExportedModel(graph).eval(), inputs))
        for key, value in _build_metadata(predictor, inputs.shape[2:], crops).items():
            model.metadata_props.add(key=key, value=value)
        if int8:
            quantize_weights(model)
        if not crops:
            prepend_preprocessing(model, predictor.preprocessing)
        temporary_path.write_bytes(model.SerializeToString())
        session = _open_session(temporary_path)
        images = images or _save_images(synthetic_images, directory)
        tolerance = _INT8_TOLERANCE if int8 else _TOLERANCE
        return _check_predictions(predictor, session, images, crops, tolerance)


def _prepare_graph(graph: InferenceModel) -> InferenceModel:
    size = sum(weight.nbytes for weight in graph.parameters())
    if size > _MAX_BYTES:
        raise UserError(
            f"cannot export {size / 1e9:.1f} GB of weights, over ONNX's limit of 2 GB: "
            "train with a lower reduced_channels"
        )
    graph = copy.deepcopy(graph).cpu()
    for module in contract.find_modules(graph.network, contract.PreparesExport):
        module.prepare_export()
    return graph


def _generate_images() -> list[np.ndarray]:
    """Generate ``(H, W, 3)`` uint8 images of smooth noise, with several aspect ratios."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(len(_SYNTHETIC_IMAGE_SIZES), 1, 3, 12, 12, generator=generator)
    images = []
    for grid, size in zip(noise, _SYNTHETIC_IMAGE_SIZES, strict=True):
        image = 255 * F.interpolate(grid, size, mode="bilinear")[0]
        images.append(image.permute(1, 2, 0).byte().contiguous().numpy())
    return images


def _save_images(images: list[np.ndarray], directory: str) -> list[str]:
    paths = [f"{directory}/generated_{index}.png" for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image).save(path)
    return paths


def _trace(model: _ExportedModel, inputs: Tensor) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.onnx.export(
                model,
                (inputs,),
                input_names=["images"],
                output_names=model.output_names,
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"cannot export: torch's exporter fails on this model ({cause})") from error


def _optimize(program: "torch.onnx.ONNXProgram") -> "ModelProto":
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass
    from onnxscript.optimizer import fold_constants, remove_unused_nodes

    # Fold the resized position embedding, which exceeds the exporter's size limit for folding.
    # Cast nodes keep that limit, so that the OOD detector's index stays in int8.
    fold_constants(program.model, should_fold=lambda node: node.op_type != "Cast" or None)
    remove_unused_nodes(program.model)
    # Each node's metadata holds a stack trace, with local paths.
    ClearMetadataAndDocStringPass()(program.model)
    return program.model_proto


def _build_metadata(predictor: Predictor, crop_size: Sequence[int], crops: bool) -> dict[str, str]:
    input_format = "uint8 (batch, any height, any width, 3), RGB; the model does the steps"
    if crops:
        input_format = "float32 (batch, 3, height, width), RGB from 0 to 255, after the steps"
    preprocessing = {
        "decode": "8-bit RGB, turned upright by its EXIF tag and laid on white",
        "decoding": predictor.preprocessing.decoding,
        "steps": predictor.preprocessing.config,
        "input": input_format,
        "height": crop_size[0],
        "width": crop_size[1],
    }
    calibration = None if predictor.is_multi_label else predictor.record.evaluation.calibration
    entries = {
        "classes": predictor.classes,
        "preprocessing": preprocessing,
        "calibration": encode_calibration(calibration),
        "multi_label": predictor.is_multi_label,
        "dakb_mm_version": __version__,
    }
    return {key: json.dumps(value) for key, value in entries.items()}


def _open_session(path: Path) -> "InferenceSession":
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    # The exporter silently specialises a dimension that the model's code depends on.
    if isinstance(session.get_inputs()[0].shape[0], int):
        raise UserError("cannot export: this model's code ties it to one batch size")
    return session


def _check_predictions(
    predictor: Predictor,
    session: "InferenceSession",
    images: Sequence[str],
    crops: bool,
    tolerance: float,
) -> ExportCheck:
    """Raise if the graph is wrong. A difference that decoding causes is only reported."""
    from .onnx_client import classify, read_photo

    # The file computes in float32, so the reference must too.
    reference = copy.copy(predictor)
    reference.inference_model = copy.deepcopy(predictor.inference_model).cpu()
    contract.set_frozen_precision(reference.network, None)

    def compare(source: ImageSource, actual: dict[str, float]) -> tuple[Prediction, float]:
        (expected,) = reference.predict(source, top_k=len(actual))
        # Unlike the built-in max, np.max propagates NaN.
        return expected, float(np.max([abs(expected.top[name] - actual[name]) for name in actual]))

    result = ExportCheck(len(images))
    failures = []
    for path in tqdm(images, desc="Checking", unit="image", delay=2, leave=False):
        try:
            if crops:
                pixels = predictor.preprocessing.pixels(path).flip(0).float().numpy()
            else:
                pixels = read_photo(session, path)
        except _DECODING_ERRORS as error:
            result.mismatches.append(f"{path}: onnx_client.py cannot decode it ({error})")
            continue
        probabilities, is_ood = classify(session, pixels)
        expected, difference = compare(path, probabilities)
        # Several sigmoids can round to 1, so a tie goes to the expected class.
        label = max(expected.top, key=probabilities.__getitem__)
        result.top1_match_count += label == expected.label
        result.max_difference = max(result.max_difference, difference)
        if difference <= tolerance and label == expected.label and is_ood == expected.unfamiliar:
            continue
        message = (
            f"{path}: ONNX gives {label} (unfamiliar: {is_ood}), predict gives {expected.label} "
            f"(unfamiliar: {expected.unfamiliar}), and the probabilities differ by {difference:.3f}"
        )
        result.mismatches.append(message)
        if not crops:  # Compare again on the client's pixels, to exclude decoding.
            difference = compare(pixels, probabilities)[1]
        if not difference <= tolerance:
            failures.append(message)
    if len(failures) > _MAX_FAILURE_FRACTION * len(images) or not result.top1_match_count:
        examples = "; ".join((failures or result.mismatches)[:5])
        raise UserError(f"not exported, since the file failed its check: {examples}")
    return result
