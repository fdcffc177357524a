"""The settings that each device gets. Only the CPU is real here, and test_gpu.py has the rest."""

import copy
from types import SimpleNamespace

import pytest
import torch
from helpers import build_tiny_config, find_changed_weights, run_dakb
from mmengine.optim import build_optim_wrapper

from dakb_mm import Predictor
from dakb_mm.apis import train
from dakb_mm.engine import fast_path
from dakb_mm.engine.fast_path import FastPath, patch_fused_sgd
from dakb_mm.utils import devices
from dakb_mm.utils.errors import UserError

SGD = {"optimizer": {"type": "SGD", "lr": 0.1, "momentum": 0.9}}
AMP = {"type": "AmpOptimWrapper", **SGD}


@pytest.mark.parametrize(
    ("device", "has_bfloat16", "config", "training_dtype", "frozen_dtype"),
    [
        ("cuda", True, {}, torch.bfloat16, torch.bfloat16),
        ("cuda", False, {}, torch.float16, torch.float16),
        ("cuda", True, {"precision": "full", "optim_wrapper": AMP}, None, None),
        ("cpu", True, {}, None, torch.bfloat16),
        ("cpu", False, {}, None, None),
        ("cpu", True, {"precision": "mixed"}, torch.bfloat16, torch.bfloat16),
        ("mps", False, {}, None, None),
        ("mps", False, {"optim_wrapper": AMP}, torch.bfloat16, None),
    ],
)
def test_precision_depends_on_device(
    monkeypatch, device, has_bfloat16, config, training_dtype, frozen_dtype
):
    monkeypatch.setattr(fast_path, "choose_device", lambda _: torch.device(device))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7 + has_bfloat16, 5))
    monkeypatch.setattr(devices, "has_cpu_bfloat16", lambda: has_bfloat16)
    path = FastPath.from_config(config)
    assert path.training_dtype == training_dtype
    assert devices.get_frozen_dtype(path.device, config.get("precision", "auto")) == frozen_dtype
    wrapper = path.configure_optim_wrapper(config.get("optim_wrapper", SGD))
    assert wrapper["type"].endswith("MixedPrecisionOptimWrapper") == bool(training_dtype)
    is_fused = device != "mps" and training_dtype != torch.float16
    assert wrapper["optimizer"].get("fused", False) == is_fused


@pytest.mark.parametrize(("cores", "processes", "workers"), [(16, 1, 15), (64, 1, 16), (32, 8, 3)])
def test_gpu_worker_count_depends_on_available_cores(monkeypatch, cores, processes, workers):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    loader = FastPath(torch.device("cuda"), None).configure_loader({})
    assert loader["num_workers"] == workers
    assert loader["persistent_workers"] is True
    assert loader["pin_memory"] is True


@pytest.mark.parametrize(("megabytes", "workers"), [(1000, 16), (200, 7), (64, 1), (20, 0)])
def test_worker_batches_fit_in_shared_memory(monkeypatch, tmp_path, megabytes, workers):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(fast_path, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=megabytes * 10**6))
    images = [{"inputs": torch.zeros(3, 448, 448, dtype=torch.uint8)}]
    path = FastPath(torch.device("cuda"), None)
    assert path.configure_loader({"dataset": images, "batch_size": 20})["num_workers"] == workers


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_cpu_run_uses_and_logs_its_frozen_precision(
    image_root, tmp_path, monkeypatch, has_bfloat16
):
    monkeypatch.setattr(devices, "has_cpu_bfloat16", lambda: has_bfloat16)
    train(build_tiny_config(image_root, tmp_path, {"precision": "auto", "train_cfg.max_epochs": 2}))
    name = "bfloat16" if has_bfloat16 else "float32"
    assert f"frozen passes in {name}, a fused" in next(tmp_path.glob("*/*.log")).read_text()
    images = sorted(image_root.glob("test/*/*.png"))
    fast = Predictor(tmp_path, precision="auto").compute_logits(images)
    full = Predictor(tmp_path, precision="full").compute_logits(images)
    assert fast.dtype == torch.float32
    assert torch.equal(fast, full) != has_bfloat16
    torch.testing.assert_close(fast, full, atol=0.05, rtol=0)


def test_float16_overflow_skips_step_and_lowers_loss_scale():
    model = torch.nn.Linear(2, 1)
    config = FastPath(torch.device("cpu"), torch.float16).configure_optim_wrapper(SGD)
    wrapper = build_optim_wrapper(model, config)
    before = copy.deepcopy(model.state_dict())
    with wrapper.optim_context(model):
        loss = model(torch.full((1, 2), 100.0)).float().sum()
    wrapper.update_params(loss)
    assert not find_changed_weights(before, model.state_dict())
    assert wrapper.loss_scaler.get_scale() == 2**15


def test_fused_sgd_accepts_parameter_with_late_first_gradient():
    results = []
    for config in (SGD, FastPath(torch.device("cpu"), None).configure_optim_wrapper(SGD)):
        model = torch.nn.ParameterList([torch.ones(3), torch.ones(3)])
        wrapper = patch_fused_sgd(build_optim_wrapper(model, copy.deepcopy(config)))
        for count in (1, 2, 2):
            wrapper.update_params(sum(weight.square().sum() for weight in list(model)[:count]))
        results.append(model.state_dict())
    torch.testing.assert_close(*results)


def test_gpu_without_kernels_raises_user_error(monkeypatch):
    def raise_cuda_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    with pytest.raises(UserError, match="has no kernels for this GPU"):
        devices.choose_device("cuda")


def test_indexed_gpu_becomes_current_device(monkeypatch):
    chosen = []
    monkeypatch.setattr(devices, "choose_device", torch.device)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    assert run_dakb("predict", "missing.pth", "missing.png", "--device", "cuda:1") == 1
    assert chosen == [torch.device("cuda:1")]


def test_unavailable_device_is_refused(image_root, tmp_path, capsys):
    assert (
        run_dakb("train", "--data-root", image_root, "--work-dir", tmp_path, "--device", "cuda:99")
        == 1
    )
    assert "cannot use device 'cuda:99'" in capsys.readouterr().err


def test_mixed_precision_is_refused_on_cpu_without_bfloat16(monkeypatch):
    monkeypatch.setattr(devices, "has_cpu_bfloat16", lambda: False)
    with pytest.raises(UserError, match="`precision=mixed` needs"):
        FastPath.from_config({"device": "cpu", "precision": "mixed"})


def test_tf32_context_restores_and_respects_fp32_precision():
    matmul = torch.backends.cuda.matmul
    with devices.enable_tf32_matmul():
        assert matmul.allow_tf32
    assert not matmul.allow_tf32
    if hasattr(matmul, "fp32_precision"):
        for choice in ("tf32", "ieee"):
            matmul.fp32_precision = choice
            with devices.enable_tf32_matmul():
                assert matmul.fp32_precision == choice
        matmul.fp32_precision = "none"
