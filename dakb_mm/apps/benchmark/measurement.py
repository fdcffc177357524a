"""Measures the time, peak memory and numerical error of a function, on any device."""

import itertools
import statistics
import timeit
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from ...ops import matrix_power
from ...utils.devices import read_synchronized_clock

Workload = Callable[[], object]
TensorFunction = Callable[[Tensor], Tensor]


class Cost(NamedTuple):
    """The median time of a workload, and its peak tensor memory above the initial allocation."""

    milliseconds: float
    megabytes: float


def measure_costs(
    workloads: Mapping[str, Workload], device: torch.device, repeats: int
) -> dict[str, Cost]:
    """Measure the time and peak memory of each workload.

    Args:
        workloads: Functions with no arguments, by name.
        device: The device that they run on.
        repeats: The number of timed runs of each.

    Returns:
        The cost of each workload, by name.
    """
    if device.type == "cuda":
        for workload in workloads.values():
            workload()  # Otherwise cuDNN's algorithm search would set the peak.
    # On a CPU this is also the warm-up.
    peaks = {name: _measure_peak_bytes(workload, device) for name, workload in workloads.items()}
    seconds = measure_median_seconds(workloads, repeats)
    return {name: Cost(1e3 * seconds[name], peaks[name] / 1e6) for name in workloads}


def measure_median_seconds(workloads: Mapping[str, Workload], repeats: int) -> dict[str, float]:
    """Return the median time of each workload over ``repeats`` runs, by name.

    The runs are interleaved, so that a change in system load affects all workloads equally.
    """
    seconds: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(repeats):
        for name, workload in workloads.items():
            seconds[name].append(timeit.timeit(workload, timer=read_synchronized_clock, number=1))
    return {name: statistics.median(samples) for name, samples in seconds.items()}


def _measure_peak_bytes(workload: Workload, device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        workload()
        return torch.cuda.max_memory_allocated(device) - initial_bytes
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        workload()
    assert recording.profiler is not None
    events = recording.profiler.kineto_results.events()
    allocations = [event for event in events if event.name() == "[memory]"]
    allocations.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in allocations), default=0)


def compute_value_and_gradient(
    function: TensorFunction, inputs: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor]:
    """Run a function forward and backward.

    Args:
        function: A differentiable function of one tensor.
        inputs: Its argument.
        upstream: The gradient with respect to its output, in the output's shape.

    Returns:
        The output, and the gradient with respect to ``inputs``.
    """
    inputs = inputs.detach().requires_grad_()
    value = function(inputs)
    (gradient,) = torch.autograd.grad(value, inputs, upstream.to(value.dtype))
    return value.detach(), gradient


def compute_max_errors(
    function: TensorFunction,
    inputs: Tensor,
    exact: TensorFunction = lambda matrix: matrix_power(matrix, solver="eigh"),
) -> tuple[float, float]:
    """Compare a function and its gradient with a float64 reference.

    Args:
        function: The function to check.
        inputs: A batch of shape ``(B, ...)``.
        exact: The reference, which runs in float64 on the CPU.

    Returns:
        The batch's maximum relative Frobenius errors of the value and of the gradient.
    """
    reference_inputs = inputs.cpu().double()  # MPS has no float64.
    with torch.no_grad():
        shape = exact(reference_inputs[:1]).shape[1:]
    upstream = torch.randn(len(inputs), *shape, generator=torch.Generator().manual_seed(0))
    actual = compute_value_and_gradient(function, inputs, upstream.to(inputs.device))
    expected = compute_value_and_gradient(exact, reference_inputs, upstream)
    value_error, gradient_error = map(_compute_max_relative_error, actual, expected)
    return value_error, gradient_error


def _compute_max_relative_error(actual: Tensor, expected: Tensor) -> float:
    errors = (actual.cpu() - expected).flatten(1).norm(dim=1)
    return float((errors / expected.flatten(1).norm(dim=1).clamp_min(1e-300)).max())
