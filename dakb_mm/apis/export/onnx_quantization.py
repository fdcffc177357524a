"""Quantises an ONNX model's weights to int8, using only standard operators.

onnxruntime's own quantiser skips convolutions, and needs an operator that other runtimes lack.
"""

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

_BLOCK_SIZE = 64
_MIN_WEIGHT_COUNT = 4096
_QUANTIZED_OPERATORS = ("Conv", "Gemm", "MatMul")


def quantize_weights(model: ModelProto) -> None:
    """Quantise Conv, Gemm and MatMul weights to int8 in place, with one scale per 64 values.

    A runtime folds the dequantisation nodes when it loads the file, and computes in float32.
    """
    graph = model.graph
    weight_names = {node.input[1] for node in graph.node if node.op_type in _QUANTIZED_OPERATORS}
    for tensor in list(graph.initializer):
        name = tensor.name
        size = np.prod(tensor.dims)
        if name not in weight_names or size < _MIN_WEIGHT_COUNT or size % _BLOCK_SIZE:
            continue
        blocks = numpy_helper.to_array(tensor).reshape(-1, _BLOCK_SIZE)
        scales = np.maximum(np.abs(blocks).max(1, keepdims=True), 1e-12) / 127
        shape = np.array(tensor.dims, np.int64)
        graph.initializer.append(numpy_helper.from_array(scales, f"{name}.scales"))
        graph.initializer.append(numpy_helper.from_array(shape, f"{name}.shape"))
        codes = np.round(blocks / scales).astype(np.int8)
        tensor.CopyFrom(numpy_helper.from_array(codes, f"{name}.codes"))
        nodes = (
            helper.make_node("Cast", [f"{name}.codes"], [f"{name}.floats"], to=TensorProto.FLOAT),
            helper.make_node("Mul", [f"{name}.floats", f"{name}.scales"], [f"{name}.blocks"]),
            helper.make_node("Reshape", [f"{name}.blocks", f"{name}.shape"], [name]),
        )
        for index, node in enumerate(nodes):
            graph.node.insert(index, node)
