"""Linear layers in int8, which an x86 CPU computes twice as fast as in any floating-point type."""

import platform
from collections.abc import Callable
from typing import Any, NamedTuple

import scipy.linalg
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .precision import disable_autocast

# Weights get 7 bits, because AVX2 adds pairs of products in int16, which 8 bits would overflow.
_MAX_QUANTIZED_WEIGHT = 63
_MAX_QUANTIZED_INPUT = 127
# For a smaller layer, quantising the input costs more than the int8 multiplication saves.
_MIN_WEIGHT_COUNT = 2**17
_SAMPLE_STRIDE = 4099
_HADAMARD = torch.tensor(scipy.linalg.hadamard(16) / 4, dtype=torch.float32)


def has_fast_cpu_int8() -> bool:
    """Return whether this is an x86 CPU with AVX2, and torch was built with oneDNN."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return is_x86 and torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()


class _PackedWeight(NamedTuple):
    """A quantised weight in oneDNN's layout. ``sample`` holds some of the original values."""

    quantized: Tensor
    scales: Tensor
    zero_points: Tensor
    row_sums: Tensor
    sample: Tensor


_PACKED_WEIGHT_CACHE = WeakIdKeyDictionary()


def _rotate_channels(rows: Tensor, weight: Tensor) -> Tensor:
    """Apply a block Hadamard rotation if ``weight`` ends an MLP, whose activations have outliers.

    Rotating both the inputs and the weight preserves their product, and halves its error.
    """
    out_features, in_features = weight.shape
    if in_features < 2 * out_features or in_features % len(_HADAMARD):
        return rows
    return (rows.reshape(-1, len(_HADAMARD)) @ _HADAMARD).view(rows.shape)


def _pack_weight(weight: Tensor) -> _PackedWeight:
    """Quantise ``weight`` with one scale per row, or return the cached result."""
    # Fused optimisers and weight averaging change a weight without changing its version counter.
    sample = weight.detach().flatten()[::_SAMPLE_STRIDE]
    cached = _PACKED_WEIGHT_CACHE.get(weight)
    if cached is not None and torch.equal(cached.sample, sample):
        return cached
    values = _rotate_channels(weight.detach().float(), weight)
    scales = values.abs().amax(1).clamp_min(1e-12) / _MAX_QUANTIZED_WEIGHT
    rounded = (values / scales[:, None]).round_()
    packed = _PackedWeight(
        quantized=torch.ops.onednn.qlinear_prepack(rounded.to(torch.int8), None),
        scales=scales,
        zero_points=torch.zeros(len(scales), dtype=torch.long),
        row_sums=rounded.sum(1) * scales,
        sample=sample.clone(),
    )
    _PACKED_WEIGHT_CACHE[weight] = packed
    return packed


def int8_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Approximate ``F.linear`` to about 1% with an int8 matrix multiplication.

    Each token has its own quantisation scale. A transformer has a few tokens that are a hundred
    times larger than the rest, so a shared scale would round the others to zero.

    Args:
        inputs: ``(..., in_features)``.
        weight: ``(out_features, in_features)``.
        bias: ``(out_features,)``.

    Returns:
        ``(..., out_features)`` in float32, with no gradient.
    """
    with disable_autocast(inputs):
        packed = _pack_weight(weight)
        tokens = _rotate_channels(inputs.detach().flatten(0, -2).float(), weight)
        minimum = tokens.amin(1, keepdim=True)
        maximum = tokens.amax(1, keepdim=True)
        midpoint = (minimum + maximum) / 2
        scale = ((maximum - minimum) / (2 * _MAX_QUANTIZED_INPUT)).clamp_min_(1e-12)
        signed = (tokens - midpoint).div_(scale).round_().to(torch.int8)
        # oneDNN is fast only for unsigned inputs. Flipping the top bit adds 128.
        unsigned = signed.view(torch.uint8).bitwise_xor_(128)
        weight_args = (packed.quantized, packed.scales, packed.zero_points)
        outputs = torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, *weight_args, None, 1.0, 0, torch.float32, "none", [], ""
        )
        outputs.mul_(scale).addcmul_(midpoint, packed.row_sums)
        if bias is not None:
            outputs.add_(bias.detach())
        return outputs.unflatten(0, inputs.shape[:-1])


class Int8LinearMode(TorchFunctionMode):
    """Context manager that runs each large linear layer as ``int8_linear``."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        weight = args[1] if func is F.linear and len(args) > 1 else None
        if isinstance(weight, nn.Parameter) and weight.numel() >= _MIN_WEIGHT_COUNT:
            func = int8_linear
        return func(*args, **(kwargs or {}))
