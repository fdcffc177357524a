"""Importing dakb_mm leaves other projects' loading unchanged, and loading executes no code."""

import ast
import functools
import http.server
import os
import sys
import threading
from types import SimpleNamespace

import mmengine.runner.checkpoint as mm_checkpoint
import mmengine.runner.runner as mm_runner
import pytest
import torch
from helpers import REPOSITORY, PickledCall
from mmengine.config import ConfigDict
from mmengine.hooks import checkpoint_hook
from mmengine.runner import Runner
from mmengine.runner.checkpoint import CheckpointLoader
from mmpretrain.utils import dependency

from dakb_mm.checkpoints import read_checkpoint
from dakb_mm.utils import upstream
from dakb_mm.utils.errors import UserError


@pytest.fixture(params=["file", "URL"])
def save_checkpoint(request, tmp_path, monkeypatch):
    """A function that saves a checkpoint, and returns its path or its loopback URL."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        base = f"http://127.0.0.1:{server.server_port}" if request.param == "URL" else tmp_path

        def save(content):
            torch.save(content, tmp_path / "model.pth")
            return f"{base}/model.pth"

        yield save
        server.shutdown()


def test_third_party_checkpoint_loads_unchanged(save_checkpoint):
    content = {"meta": {"config": "a = 1", "settings": ConfigDict(b={"c": 2})}}
    assert CheckpointLoader.load_checkpoint(save_checkpoint(content)) == content


@pytest.mark.filterwarnings("ignore:Environment variable")
def test_pickled_code_runs_only_with_torch_opt_out_variable(save_checkpoint, tmp_path, monkeypatch):
    source = save_checkpoint({"meta": PickledCall(os.mkdir, str(tmp_path / "marker"))})
    with pytest.raises(UserError, match="could run code"):
        read_checkpoint(source)
    assert not (tmp_path / "marker").exists()
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    read_checkpoint(source)
    assert (tmp_path / "marker").exists()


def test_config_without_package_hooks_gets_stock_runner(tmp_path):
    model = {"type": "ImageClassifier", "backbone": {"type": "LeNet5"}}
    cfg = ConfigDict(model=model, work_dir=str(tmp_path), default_scope="mmpretrain")
    runner = Runner.from_cfg(cfg)
    assert type(runner) is Runner
    assert all(type(hook).__module__.startswith("mmengine.") for hook in runner.hooks)


@pytest.mark.usefixtures("dakb_run")
def test_training_leaves_mmengine_checkpoint_functions_unpatched():
    assert mm_runner.save_checkpoint is mm_checkpoint.save_checkpoint
    assert mm_checkpoint.load_url.__module__.startswith(("torch.", "mmengine."))
    assert Runner.resume.__code__.co_filename == mm_runner.__file__
    assert "open" not in vars(checkpoint_hook)


@pytest.mark.parametrize("is_compatible", [True, False])
def test_multimodal_models_are_disabled_only_if_broken(is_compatible, monkeypatch):
    """``make transformers`` trains beside the real transformers 5."""
    module = SimpleNamespace(apply_chunking_to_forward=None, prune_linear_layer=None)
    if is_compatible:
        module.find_pruneable_heads_and_indices = None
    monkeypatch.setitem(sys.modules, "transformers.modeling_utils", module)
    monkeypatch.setattr(dependency, "WITH_MULTIMODAL", True)
    upstream.disable_broken_multimodal_models()
    assert dependency.WITH_MULTIMODAL is is_compatible


def iterate_referenced_names(path):
    """Yield the dotted name of each import, and of each attribute of a plain name."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield f"{node.value.id}.{node.attr}"


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [("dakb_mm", ("unittest", "mock.", "sys.argv")), ("dakb_cli", ("unittest", "mock."))],
)
def test_production_code_uses_no_mock_and_library_reads_no_argv(package, forbidden):
    paths = list((REPOSITORY / package).rglob("*.py"))
    assert paths
    for path in paths:
        assert not [
            name for name in iterate_referenced_names(path) if name.startswith(forbidden)
        ], path
