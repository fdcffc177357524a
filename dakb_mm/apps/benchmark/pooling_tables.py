"""Benchmarks the pooling on synthetic tensors.

Each ``measure_`` function yields a header row, and then rows of formatted values.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.runners.compiling import compile_neck_and_head
from ...models import KernelBilinearHead
from ...models.contract import build_model
from ...ops import compute_kernel_matrix, kernel_bilinear_pool, matrix_power, normalize_features
from ...utils.devices import get_half_dtype
from .measurement import (
    Cost,
    TensorFunction,
    compute_max_errors,
    compute_value_and_gradient,
    measure_costs,
)

_CLASS_COUNT = 200
_VGG_STRIDE = 16

TableRows = Iterator[list[str]]


@dataclasses.dataclass(frozen=True)
class BenchmarkSettings:
    """Holds the options of ``dakb benchmark``.

    The defaults are the paper's: VGG-16's 512 x 28 x 28 feature map of a 448 px image.
    """

    device: torch.device
    batch_size: int = 20
    channels: int = 512
    image_size: int = 448
    repeats: int = 3
    amp: bool = False
    compile: bool = False

    @property
    def map_size(self) -> int:
        """The height and width of the feature map."""
        return self.image_size // _VGG_STRIDE

    def create_autocast(self) -> torch.autocast:
        """Create an autocast context, which is disabled unless ``amp`` is set."""
        dtype = get_half_dtype(self.device) or torch.bfloat16
        return torch.autocast(self.device.type, dtype, enabled=self.amp)

    def generate_feature_maps(self) -> Tensor:
        """Generate feature maps of shape ``(batch_size, channels, map_size, map_size)``.

        They are sparse and correlated like real ones, so that the kernel matrix is indefinite.
        """
        generator = torch.Generator().manual_seed(0)
        sources = torch.randn(self.batch_size, 256, self.map_size**2, generator=generator)
        mixing = torch.randn(self.channels, 256, generator=generator) / torch.arange(4, 260) ** 0.75
        mixed = mixing @ sources
        maps = (mixed - mixed.std()).relu().unflatten(2, (self.map_size, self.map_size))
        return maps.to(self.device, memory_format=torch.channels_last)


def _compute_power_with_autograd(matrix: Tensor) -> Tensor:
    """Compute the matrix power, differentiated by plain autograd through ``eigh``."""
    values, vectors = torch.linalg.eigh((matrix + matrix.mT) / 2)
    smoothing = 1e-3 * values.norm(dim=-1, keepdim=True)
    return (vectors * (values * torch.hypot(values, smoothing) ** -0.5).unsqueeze(-2)) @ vectors.mT


def _format_cost(cost: Cost) -> list[str]:
    return [f"{cost.milliseconds:.1f}", f"{cost.megabytes:.1f}"]


def _format_percentage(error: float) -> str:
    return f"{100 * error:.3f}%" if math.isfinite(error) else "not finite"


def measure_matrix_power(settings: BenchmarkSettings) -> TableRows:
    """Measure the forward and backward pass of each matrix power solver."""
    features = normalize_features(settings.generate_feature_maps().flatten(2))
    sigmoid = compute_kernel_matrix(features)
    linear = compute_kernel_matrix(features, "linear")
    variants: dict[str, tuple[TensorFunction, Tensor]] = {
        "eigh": (functools.partial(matrix_power, solver="eigh"), sigmoid),
        "iterative": (
            settings.create_autocast()(functools.partial(matrix_power, solver="iterative")),
            sigmoid,
        ),
        "newton_schulz, on X X^T": (
            functools.partial(matrix_power, solver="newton_schulz"),
            linear,
        ),
        "autograd through eigh": (_compute_power_with_autograd, sigmoid),
    }
    upstream = torch.randn_like(sigmoid)
    workloads = {
        name: functools.partial(compute_value_and_gradient, *variant, upstream)
        for name, variant in variants.items()
    }
    yield ["solver", "ms", "peak MB", "value error", "gradient error"]
    for name, cost in measure_costs(workloads, settings.device, settings.repeats).items():
        errors = compute_max_errors(*variants[name])
        yield [name, *_format_cost(cost), *map(_format_percentage, errors)]


def _build_training_step(
    model: Any, get_inputs: Callable[[], object], settings: BenchmarkSettings, update: bool
) -> Callable[[], None]:
    model.to(settings.device)
    if settings.compile:
        modules: Any = model if hasattr(model, "head") else SimpleNamespace(head=model)
        compile_neck_and_head(modules, settings.batch_size)
    is_fused = settings.device.type in ("cpu", "cuda")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, weight_decay=1e-5, fused=is_fused)
    labels = torch.arange(settings.batch_size, device=settings.device) % _CLASS_COUNT

    def run_step() -> None:
        with settings.create_autocast():
            loss = F.cross_entropy(model(get_inputs()), labels)
        loss.backward()
        if update:
            optimizer.step()
        optimizer.zero_grad()

    return run_step


def _build_head_step(settings: BenchmarkSettings, **head_kwargs: Any) -> Callable[[], None]:
    maps = settings.generate_feature_maps()
    head = KernelBilinearHead(
        _CLASS_COUNT, settings.channels, reduced_channels=None, standardize=False, **head_kwargs
    )
    return _build_training_step(
        head, lambda: (maps.detach().requires_grad_(),), settings, update=False
    )


def measure_head(settings: BenchmarkSettings) -> TableRows:
    """Measure the head with each solver, from the feature map to the loss and back."""
    variants: dict[str, dict[str, Any]] = {
        "eigh": {"solver": "eigh"},
        "iterative": {"solver": "iterative"},
        "newton_schulz, on X X^T": {"solver": "newton_schulz", "kernel": "linear"},
    }
    workloads = {name: _build_head_step(settings, **kwargs) for name, kwargs in variants.items()}
    yield ["solver", "ms", "peak MB", "descriptor error", "gradient error"]
    for name, cost in measure_costs(workloads, settings.device, settings.repeats).items():
        pool = functools.partial(kernel_bilinear_pool, **variants[name])
        exact = functools.partial(pool, solver="eigh")
        errors = compute_max_errors(
            settings.create_autocast()(pool), settings.generate_feature_maps(), exact
        )
        yield [name, *_format_cost(cost), *map(_format_percentage, errors)]


def measure_head_scaling(settings: BenchmarkSettings) -> TableRows:
    """Measure the head as its batch size, channels and image size are each halved and doubled."""
    yield ["batch", "channels", "positions"] + [
        f"{solver} {unit}" for solver in ("eigh", "iterative") for unit in ("ms", "MB")
    ]
    overrides: list[dict[str, Any]] = [{}]
    for name in ("batch_size", "channels", "image_size"):
        overrides += [{name: math.ceil(getattr(settings, name) * factor)} for factor in (0.5, 2)]
    for override in overrides:
        case = dataclasses.replace(settings, **override)
        workloads = {
            solver: _build_head_step(case, solver=solver) for solver in ("eigh", "iterative")
        }
        costs = measure_costs(workloads, case.device, case.repeats).values()
        sizes = case.batch_size, case.channels, case.map_size**2
        yield [*map(str, sizes), *(value for cost in costs for value in _format_cost(cost))]


def measure_training_step(settings: BenchmarkSettings) -> TableRows:
    """Measure a training step of VGG-16 with each pooling, including the optimiser."""
    dakb_head = {"type": "KernelBilinearHead", "standardize": False}
    newton_schulz_head = {**dakb_head, "solver": "newton_schulz", "kernel": "linear"}
    float32_settings = dataclasses.replace(settings, amp=False, compile=False)
    variants: dict[str, tuple[str | None, dict, bool, BenchmarkSettings]] = {
        "average pooling": ("GlobalAveragePooling", {"type": "LinearClsHead"}, False, settings),
        "DAKB": ("DualAttention", dakb_head, False, settings),
        "DAKB, grad_checkpointing": ("DualAttention", dakb_head, True, settings),
        "Newton-Schulz on X X^T, float32": (None, newton_schulz_head, False, float32_settings),
    }
    images = torch.randn(settings.batch_size, 3, settings.image_size, settings.image_size).to(
        settings.device
    )
    workloads = {}
    for name, (neck, head, checkpointing, case) in variants.items():
        backbone = {"model_name": "vgg16", "grad_checkpointing": checkpointing}
        config = {
            "type": "FineGrainedClassifier",
            "backbone": {"type": "TimmFeatures", **backbone},
            "neck": neck and {"type": neck},
            "head": {**head, "num_classes": _CLASS_COUNT},
        }
        workloads[name] = _build_training_step(
            build_model(config), lambda: images, case, update=True
        )
    costs = measure_costs(workloads, settings.device, settings.repeats)
    yield ["model", "ms", "peak MB", "time against average pooling"]
    for name, cost in costs.items():
        ratio = cost.milliseconds / costs["average pooling"].milliseconds
        yield [name, *_format_cost(cost), f"{ratio:.2f}"]
