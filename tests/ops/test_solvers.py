import functools
import runpy
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import reference
import torch
from helpers import REPOSITORY
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from dakb_mm.apps.benchmark import BenchmarkSettings
from dakb_mm.apps.benchmark.measurement import (
    compute_max_errors,
    compute_value_and_gradient,
    measure_costs,
)
from dakb_mm.ops import (
    bilinear_pool,
    compute_kernel_matrix,
    kernel_bilinear_pool,
    matrix_power,
    normalize_features,
)
from dakb_mm.ops.power import choose_solver
from dakb_mm.ops.solvers import MIN_ALPHA, MIN_EPS
from dakb_mm.utils.errors import UserError

_TENSOR_CORES = runpy.run_path(REPOSITORY / "tools/tensor_cores.py")
TensorCoreMode = _TENSOR_CORES["TensorCoreMode"]
emulate_mixed_precision = _TENSOR_CORES["emulate_mixed_precision"]

iterative = functools.partial(matrix_power, solver="iterative")
float16 = functools.partial(torch.autocast, "cpu", torch.float16)
bfloat16 = functools.partial(torch.autocast, "cpu", torch.bfloat16)


def measure_errors(matrices, solver="iterative", **kwargs):
    power = functools.partial(matrix_power, **kwargs)
    exact = functools.partial(power, solver="eigh")
    return compute_max_errors(functools.partial(power, solver=solver), matrices, exact)


def compute_relative_error(result, expected):
    return float((result.double() - expected).norm() / expected.norm())


class MatmulRecorder(TorchDispatchMode):
    """Records the dtype of each matrix multiplication, and the peak count of live results."""

    def __init__(self):
        super().__init__()
        self.dtypes = []
        self.results = []
        self.max_live_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__.rstrip("_").endswith("mm"):
            self.dtypes.append(result.dtype)
            self.results.append(weakref.ref(result))
            live_count = sum(result_ref() is not None for result_ref in self.results)
            self.max_live_count = max(self.max_live_count, live_count)
        return result


@given(
    st.integers(0, 2**31),
    st.integers(1, 16),
    st.floats(-7, 8),
    st.floats(MIN_ALPHA, 1),
    st.floats(-4, 1),
    st.sampled_from([nullcontext, float16]),
)
def test_iterative_equals_the_reference(seed, size, log_scale, alpha, log_eps, precision):
    rng = np.random.default_rng(seed)
    eps = max(10**log_eps, MIN_EPS)
    basis = np.linalg.qr(rng.normal(size=(size, size))).Q
    values = rng.choice([-1, 1], size) * 10 ** np.r_[0, rng.uniform(-5, 0, size - 1)]
    matrix = 10**log_scale * basis * values @ basis.T
    with precision():
        result = iterative(torch.from_numpy(matrix).float(), alpha, eps)
    assert result.dtype == torch.float32
    assert (
        compute_relative_error(
            result, torch.from_numpy(reference.compute_matrix_power(matrix, alpha, eps))
        )
        < 0.01
    )


@pytest.mark.parametrize(("alpha", "scale"), [(0.25, 1), (0.5, 1), (0.5, 1e-11)])
def test_iterative_gradcheck(alpha, scale):
    """At the small scale the norm is clamped, and takes no gradient."""
    matrix = torch.randn(2, 3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: iterative(scale * x, alpha) / scale**alpha, matrix)


@pytest.fixture(scope="module")
def ill_conditioned_matrices():
    maps = BenchmarkSettings(
        torch.device("cpu"), batch_size=1, channels=128, image_size=320
    ).generate_feature_maps()
    maps[:, :9] = 0
    inputs = maps, maps[..., :2, :2], maps[..., :1, :1], 0 * maps, 0 * maps + 1
    kernels = [
        compute_kernel_matrix(normalize_features(feature_map.flatten(2)), gamma=gamma)
        for feature_map in inputs
        for gamma in (0, -0.01, -0.1, -0.5)
    ]
    rank_one = compute_kernel_matrix(maps.mean((2, 3))[..., None], "linear")
    return torch.cat([*kernels, rank_one, torch.eye(128)[None], -torch.eye(128)[None]])


@pytest.mark.parametrize(
    "context",
    [nullcontext, bfloat16, TensorCoreMode, lambda: TensorCoreMode(truncate=True)],
    ids=["float32", "autocast", "TF32", "TF32, truncated"],
)
@pytest.mark.parametrize("solver", ["iterative", "eigh"])
def test_value_and_gradient_errors_are_below_1_and_3_percent(
    ill_conditioned_matrices, context, solver
):
    with context():
        value, gradient = measure_errors(ill_conditioned_matrices, solver)
    assert value < 0.01
    assert gradient < 0.03


@pytest.mark.parametrize("eps", [MIN_EPS, 1e-3])
@pytest.mark.parametrize("alpha", [MIN_ALPHA, 0.5, 0.95])
def test_float16_value_and_gradient_errors_are_below_1_and_3_percent(
    ill_conditioned_matrices, alpha, eps
):
    with emulate_mixed_precision():
        value, gradient = measure_errors(ill_conditioned_matrices, alpha=alpha, eps=eps)
    assert value < 0.01
    assert gradient < 0.03


def test_tensor_core_emulation_matches_float16():
    """TF32 has the same mantissa."""
    a, b = 1 + torch.rand(2, 1, 8, 8)
    with TensorCoreMode():
        tf32_result = a @ b
        float16_result = a.half().baddbmm_(a.half(), b.half(), beta=2, alpha=-0.5)
    assert torch.equal(tf32_result, a.half().float() @ b.half().float())
    torch.testing.assert_close(
        float16_result, a.half().baddbmm(a.half(), b.half(), beta=2, alpha=-0.5)
    )


@pytest.mark.parametrize("scale", [0, 1e-30, 1e-8, 2.0**16, 1e30])
def test_float16_supports_any_upstream_gradient_scale(scale):
    matrix, upstream = torch.randn(2, 2, 32, 32)
    expected = compute_value_and_gradient(matrix_power, matrix.double(), upstream)[1]
    with float16():
        gradient = compute_value_and_gradient(iterative, matrix, scale * upstream)[1]
    assert (gradient.double() - scale * expected).norm() <= 0.03 * scale * expected.norm()


@pytest.mark.parametrize("first_eigenvalue", [0.0, 1.0], ids=["zero matrix", "dead channel"])
def test_float16_does_not_overflow_at_the_largest_derivative(first_eigenvalue):
    """All of the upstream gradient is in one entry, where the slope is largest."""
    matrix, upstream = torch.tensor([[first_eigenvalue, 0], [0, 1.0]]).diag_embed()
    kwargs = {"alpha": MIN_ALPHA, "eps": MIN_EPS}
    exact = functools.partial(matrix_power, **kwargs)
    with float16():
        _, gradient = compute_value_and_gradient(
            functools.partial(iterative, **kwargs), matrix, upstream
        )
    assert (
        compute_relative_error(
            gradient, compute_value_and_gradient(exact, matrix.double(), upstream)[1]
        )
        < 0.03
    )


@pytest.mark.parametrize("precision", [nullcontext, float16])
@pytest.mark.parametrize(
    ("input_index", "bad_value"),
    [(0, torch.inf), (0, torch.nan), (0, 1e30), (1, torch.inf), (1, torch.nan)],
)
def test_overflow_in_the_input_or_upstream_reaches_the_gradient(precision, input_index, bad_value):
    matrices_and_upstream = torch.randn(2, 2, 4, 4)
    matrices_and_upstream[input_index, 0, 1, 2] = bad_value
    with precision():
        gradient = compute_value_and_gradient(iterative, *matrices_and_upstream)[1]
    assert not gradient[0].isfinite().any()
    assert gradient[1].isfinite().all()


def test_defaults_use_at_most_75_matmuls():
    with float16(), MatmulRecorder() as recorder:
        compute_value_and_gradient(iterative, *torch.randn(2, 1, 4, 4))
    assert 24 < len(recorder.dtypes) <= 75
    assert set(recorder.dtypes) == {torch.float16}


@pytest.mark.parametrize(
    ("precision", "input_dtype", "iterate_dtype"),
    [
        (nullcontext, torch.float16, torch.float32),
        (bfloat16, torch.bfloat16, torch.float32),
        (float16, torch.float32, torch.float16),
        (float16, torch.float64, torch.float64),
    ],
)
@pytest.mark.parametrize(
    "pool", [kernel_bilinear_pool, functools.partial(bilinear_pool, method="improved")]
)
def test_autocast_changes_only_the_iterate_dtype(pool, precision, input_dtype, iterate_dtype):
    maps = torch.rand(1, 4, 3, 3, dtype=input_dtype)
    with precision(), MatmulRecorder() as recorder:
        descriptor = pool(maps, solver="iterative")
    assert descriptor.dtype == recorder.dtypes[0] == torch.promote_types(input_dtype, torch.float32)
    assert set(recorder.dtypes[1:]) == {iterate_dtype}


def test_iterative_does_not_synchronize_with_the_host():
    # A meta tensor has no values, so any synchronisation with the host would raise.
    matrix = torch.empty(4, 32, 32, device="meta")
    assert compute_value_and_gradient(iterative, matrix, matrix)[1].shape == matrix.shape


@pytest.mark.parametrize(("mode", "requires_grad"), [(torch.no_grad, True), (nullcontext, False)])
def test_no_iterate_is_kept_without_a_gradient(mode, requires_grad):
    with mode(), MatmulRecorder() as recorder:
        iterative(torch.randn(1, 4, 4, requires_grad=requires_grad))
    assert recorder.max_live_count <= 3


def test_float16_needs_under_260_mb_at_batch_20_of_512():
    work = functools.partial(compute_value_and_gradient, iterative, *torch.randn(2, 2, 64, 64))
    with float16():
        cost = measure_costs({"power": work}, torch.device("cpu"), 1)["power"]
    assert cost.megabytes * (20 / 2) * (512 / 64) ** 2 < 260


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.skipif(torch.__version__ < "2.9", reason="it cannot compile for a second alpha")
def test_compiles_as_full_graph_with_an_uncached_plan(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(iterative, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    matrix, upstream = torch.randn(2, 2, 5, 5)
    # No other test uses these values, and the second must not get the first one's weights.
    for alpha in (0.311 + dynamic / 10, 0.811 + dynamic / 10):
        with float16():
            results = [
                compute_value_and_gradient(lambda x, f=f, a=alpha: f(x, a, 0.07), matrix, upstream)
                for f in (compiled, iterative)
            ]
        torch.testing.assert_close(*results, rtol=0.01, atol=0.01)


def test_exports_with_a_dynamic_batch():
    onnxruntime = pytest.importorskip("onnxruntime")

    class Power(torch.nn.Module):
        def forward(self, matrix):
            return iterative(matrix, alpha=0.37)

    program = torch.onnx.export(
        Power().eval(),
        (torch.randn(2, 5, 5),),
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        dynamo=True,
        verbose=False,
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    matrix = torch.randn(3, 5, 5)
    (result,) = session.run(None, {"matrix": matrix.numpy()})
    assert (
        compute_relative_error(torch.from_numpy(result), matrix_power(matrix.double(), 0.37)) < 0.01
    )


def test_newton_schulz_follows_its_formula():
    features = torch.randn(1, 6, 20, dtype=torch.float64)
    matrix = features @ features.mT
    values, vectors = np.linalg.eigh(matrix[0].numpy())
    root = values / values.sum()
    inverse = 1
    for _ in range(5):
        factor = (3 - inverse * root) / 2
        root = root * factor
        inverse = inverse * factor
    expected = vectors * root * np.sqrt(values.sum()) @ vectors.T
    solve = functools.partial(matrix_power, solver="newton_schulz")
    np.testing.assert_allclose(solve(matrix)[0], expected)
    assert all(
        tensor.isfinite().all()
        for tensor in compute_value_and_gradient(solve, 0 * matrix.float(), matrix)
    )


@pytest.mark.parametrize(
    ("device", "alpha", "eps", "solver"),
    [
        ("cpu", 0.5, 1e-3, "eigh"),
        ("cuda", 0.5, 1e-3, "iterative"),
        ("mps", 0.25, 1e-4, "iterative"),
        ("cuda", 0.2, 1e-3, "eigh"),
        ("cuda", 0.5, 1e-5, "eigh"),
    ],
)
def test_auto_picks_by_device_and_settings(device, alpha, eps, solver):
    assert choose_solver("auto", device, alpha, eps) == solver


@pytest.mark.parametrize(
    ("solver", "alpha", "eps"),
    [("iterative", 0.2, 1e-3), ("iterative", 0.5, 1e-5), ("newton_schulz", 0.3, 1e-3)],
)
def test_solver_rejects_unsupported_alpha_and_eps(solver, alpha, eps):
    with pytest.raises(UserError, match=f"the {solver} solver needs alpha"):
        matrix_power(torch.eye(2), alpha, eps, solver)


def test_measure_reports_peak_not_total_memory():
    def allocate():
        for _ in range(3):
            torch.ones(250_000).add(1)

    cost = measure_costs({"work": allocate}, torch.device("cpu"), 1)["work"]
    assert cost.megabytes == pytest.approx(2, 0.01)
