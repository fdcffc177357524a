"""Compiling the modules of a model."""

from types import SimpleNamespace

import pytest
import torch
from helpers import build_tiny_config, find_changed_weights, read_weights

from dakb_mm.apis import train
from dakb_mm.engine.runners import compiling, device_runner


@pytest.mark.parametrize("is_requested", [True, False], ids=["requested", "automatic"])
def test_compiled_modules_run_in_mixed_precision(image_root, tmp_path, monkeypatch, is_requested):
    calls = []
    original_compile = torch.compile

    def compile_and_record_calls(function, **_):
        compiled = function
        if function.__name__ == "forward":
            compiled = original_compile(function, backend="eager")

        def run(inputs):
            calls.append((function.__name__, torch.is_grad_enabled()))
            return compiled(inputs)

        return run

    monkeypatch.setattr(torch, "compile", compile_and_record_calls)
    monkeypatch.setattr(device_runner, "should_compile", lambda *_: True)
    options = {"optim_wrapper.type": "AmpOptimWrapper", "compile": is_requested or None}
    options |= {"model.backbone.out_indices": (0,), "train_cfg.max_epochs": 3}
    trained = read_weights(train(build_tiny_config(image_root, tmp_path, options)).checkpoint)
    assert {("forward", True), ("pre_logits", True)} <= set(calls)
    assert (("pre_logits", False) in calls) == is_requested
    assert not any("_orig_mod" in name for name in trained)


def test_compile_failure_is_fatal_only_if_compiling_was_requested(
    finished_run, image_root, tmp_path, monkeypatch, capsys
):
    def raise_compile_error(*_):
        raise RuntimeError("Python.h: No such file or directory\nand further lines")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: raise_compile_error)
    monkeypatch.setattr(device_runner, "should_compile", lambda *_: True)
    result = train(build_tiny_config(image_root, tmp_path / "automatic"))
    assert not find_changed_weights(read_weights(finished_run), read_weights(result.checkpoint))
    assert capsys.readouterr().out.count("uncompiled (Python.h: No such file or directory).") == 1
    with pytest.raises(RuntimeError, match=r"Python\.h"):
        train(build_tiny_config(image_root, tmp_path / "requested", {"compile": True}))


@pytest.mark.skipif(not compiling._SUPPORTED_SETTINGS, reason="torch lacks backward_pass_autocast")
def test_compiled_backward_pass_keeps_float32_of_forward_pass():
    def compute_gram(features):
        with torch.autocast("cpu", enabled=False):
            return features @ features.mT

    model = SimpleNamespace(head=SimpleNamespace(pre_logits=compute_gram))
    compiling.compile_model(model, {"backend": "aot_eager"})
    features = torch.randn(4, 9, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        results = [model.head.pre_logits(features), compute_gram(features)]
    gradients = [torch.autograd.grad(gram.square().sum(), features) for gram in results]
    torch.testing.assert_close(*gradients)
