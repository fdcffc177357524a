"""Translates a test pipeline to ONNX operators, so that a model takes images of any size."""

from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform, CenterCrop, Resize
from mmpretrain.datasets.transforms import ResizeEdge
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ...datasets.transforms import CropBottom, Preprocessing
from ...utils.errors import UserError

_INPUT_NAME = "photos"
_RESIZE_MODES = {"bilinear": "linear", "bicubic": "cubic"}


class _GraphBuilder:
    """Collects ONNX nodes. A tensor is represented by its name."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node and return its output. An input that is not a string becomes a constant."""
        names = [item if isinstance(item, str) else self._add_constant(item) for item in inputs]
        output = f"preprocessing_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _add_constant(self, value: Any) -> str:
        array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
        return self("Constant", value=numpy_helper.from_array(array))

    def get_size(self, images: str) -> str:
        """Return the height and the width of ``(B, 3, H, W)`` images."""
        return self("Shape", images, start=2)

    def cast_to_float(self, tensor: str) -> str:
        return self("Cast", tensor, to=TensorProto.FLOAT)

    def round_pixels(self, images: str) -> str:
        """Round float pixels to the values that uint8 holds."""
        return self("Clip", self("Floor", self("Add", images, 0.5)), 0.0, 255.0)


def prepend_preprocessing(model: ModelProto, preprocessing: Preprocessing) -> None:
    """Insert a test pipeline before the model's input, in place.

    Args:
        model: Its input of float32 ``(B, 3, H, W)`` crops is replaced by one of uint8
            ``(B, height, width, 3)`` images, of any size.
        preprocessing: The pipeline. An unsupported transform raises ``UserError``.
    """
    graph = _GraphBuilder()
    loader, *transforms, _packer = preprocessing.steps
    images = graph.cast_to_float(graph("Transpose", _INPUT_NAME, perm=[0, 3, 1, 2]))
    min_side = getattr(loader, "shorter_side", None)
    if min_side:
        images = _downsample(graph, images, min_side)
    for transform in transforms:
        images = _apply_transform(graph, images, transform)
    crops = model.graph.input.pop()
    graph.nodes.append(helper.make_node("Identity", [images], [crops.name]))
    shape = [crops.type.tensor_type.shape.dim[0].dim_param, "height", "width", 3]
    model.graph.input.append(helper.make_tensor_value_info(_INPUT_NAME, TensorProto.UINT8, shape))
    model.graph.value_info.append(crops)
    for index, node in enumerate(graph.nodes):
        model.graph.node.insert(index, node)


def _downsample(graph: _GraphBuilder, images: str, min_side: int) -> str:
    """Average blocks of 2, 4 or 8 pixels a side, as our decoder does for a large image."""
    size = graph.get_size(images)
    factor = graph("Identity", [1])
    shorter_side = graph("ReduceMin", size)
    for candidate in (2, 4, 8):
        is_large_enough = graph("GreaterOrEqual", shorter_side, candidate * min_side)
        factor = graph("Where", is_large_enough, [candidate], factor)
    padding = graph("Mod", graph("Neg", size), factor)
    padded = graph("Pad", images, graph("Concat", [0] * 6, padding, axis=0), mode="edge")
    output_size = graph("Div", graph.get_size(padded), factor)
    height = graph("Gather", output_size, [0])
    width = graph("Gather", output_size, [1])
    shape = graph("Concat", [0, 0], height, factor, width, factor, axis=0)
    means = graph("ReduceMean", graph("Reshape", padded, shape), [3, 5], keepdims=0)
    return graph.round_pixels(means)


def _apply_transform(graph: _GraphBuilder, images: str, transform: BaseTransform) -> str:
    # Types are compared exactly, since a subclass may compute something else.
    size = graph.get_size(images)
    if type(transform) is CropBottom:
        return graph("Slice", images, [0, 0], graph("Sub", size, [transform.pixels, 0]), [2, 3])
    if type(transform) is CenterCrop and not transform.auto_pad:
        crop_size = list(transform.crop_size[::-1])
        margin = graph.cast_to_float(graph("Max", graph("Sub", size, crop_size), 0))
        start = graph("Cast", graph("Round", graph("Div", margin, 2.0)), to=TensorProto.INT64)
        return graph("Slice", images, start, graph("Add", start, crop_size), [2, 3])
    if type(transform) is ResizeEdge and transform.interpolation in _RESIZE_MODES:
        edge = graph("ReduceMin" if transform.edge == "short" else "ReduceMax", size)
        output_size = graph("Div", graph("Mul", size, transform.scale), edge)
        return _resize(graph, images, output_size, transform)
    has_fixed_size = type(transform) is Resize and transform.scale and not transform.keep_ratio
    if has_fixed_size and transform.interpolation in _RESIZE_MODES:
        return _resize(graph, images, graph("Identity", list(transform.scale[::-1])), transform)
    raise UserError(
        f"cannot convert this model's {type(transform).__name__} transform to ONNX: add --crops, "
        "and preprocess the images yourself"
    )


def _resize(
    graph: _GraphBuilder, images: str, output_size: str, transform: Resize | ResizeEdge
) -> str:
    if transform.backend != "pillow":
        shape = graph("Concat", graph("Shape", images, end=2), output_size, axis=0)
        mode = _RESIZE_MODES[transform.interpolation]
        return graph.round_pixels(graph("Resize", images, "", "", shape, mode=mode))

    # OpenVINO ignores the antialiasing of ONNX's own Resize, and TensorRT rejects it.
    def build_matrix(axis: int) -> str:
        input_length = graph("Gather", graph.get_size(images), axis)
        output_length = graph("Gather", output_size, axis)
        return _build_resampling_matrix(graph, input_length, output_length, transform.interpolation)

    vertical = build_matrix(0)
    horizontal = graph("Transpose", build_matrix(1), perm=[1, 0])
    # Pillow resamples the width first, and rounds between the two passes.
    resampled = graph.round_pixels(graph("MatMul", images, horizontal))
    return graph.round_pixels(graph("MatMul", vertical, resampled))


def _build_resampling_matrix(
    graph: _GraphBuilder, input_length: str, output_length: str, interpolation: str
) -> str:
    """Build Pillow's ``(output_length, input_length)`` weights, for lengths known at run time."""

    def compute_centers(length: str, scale: str) -> str:
        # The unit makes every pixel centre an integer, which no runtime rounds.
        return graph("Mul", graph("Range", 1, graph("Mul", length, 2), 2), scale)

    input_centers = compute_centers(input_length, output_length)
    output_centers = graph("Unsqueeze", compute_centers(output_length, input_length), [1])
    offsets = graph.cast_to_float(graph("Sub", output_centers, input_centers))
    support = graph.cast_to_float(graph("Mul", graph("Max", input_length, output_length), 2))
    distances = graph("Div", graph("Abs", offsets), support)
    near = graph("Relu", graph("Sub", 1.0, distances))
    weights = near
    if interpolation == "bicubic":  # Keys' cubic with a = -0.5, as one formula for both its pieces.
        far = graph("Relu", graph("Sub", 2.0, distances))
        inner = graph("Mul", graph("Mul", near, near), graph("Sub", 1.0, graph("Mul", near, 2.0)))
        outer = graph("Mul", graph("Mul", far, far), graph("Sub", graph("Mul", far, 0.5), 0.5))
        weights = graph("Add", inner, outer)
    return graph("Div", weights, graph("ReduceSum", weights, [1]))
