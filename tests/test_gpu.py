"""Tests that need a CUDA device. `make gpu` runs them."""

import functools

import pytest
import torch
from helpers import build_tiny_config, find_changed_weights, read_weights

from dakb_mm.apis import evaluate, train
from dakb_mm.apps.benchmark import BenchmarkSettings
from dakb_mm.apps.benchmark.measurement import compute_max_errors
from dakb_mm.ops import (
    compute_kernel_matrix,
    kernel_bilinear_pool,
    matrix_power,
    normalize_features,
)
from dakb_mm.utils.devices import enable_tf32_matmul

pytestmark = pytest.mark.gpu


@pytest.fixture
def maps():
    return BenchmarkSettings(torch.device("cuda"), batch_size=4).generate_feature_maps()


@pytest.mark.parametrize("solver", ["iterative", "eigh"])
@pytest.mark.parametrize("gamma", [0, -0.01, -0.5])
def test_solvers_are_accurate_on_tensor_cores(maps, solver, gamma):
    matrices = compute_kernel_matrix(normalize_features(maps.flatten(2)), gamma=gamma)
    with enable_tf32_matmul(), torch.autocast("cuda", torch.bfloat16):
        value_error, gradient_error = compute_max_errors(
            functools.partial(matrix_power, solver=solver), matrices
        )
    assert value_error < 0.01
    assert gradient_error < 0.03


def test_default_pooling_never_synchronizes(maps):
    maps.requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        kernel_bilinear_pool(maps).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert maps.grad.isfinite().all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optim_wrapper.dtype": "float16", "optim_wrapper.loss_scale": 128.0},
        {"compile": True},
        {"model.type": "RefinementClassifier", "model.backbone.grad_checkpointing": True},
    ],
    ids=str,
)
def test_trains_in_mixed_precision(image_root, tmp_path, options):
    cfg = build_tiny_config(image_root, tmp_path, {**options, "precision": "mixed"})
    train(cfg)
    changed = find_changed_weights(
        read_weights(tmp_path / "epoch_3.pth"), read_weights(tmp_path / "epoch_4.pth")
    )
    assert "backbone.net.conv1.0.weight" in changed
    (score,) = evaluate(cfg, tmp_path).scores
    assert score.image_count == 9
