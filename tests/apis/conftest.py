"""Trained models and ONNX exports that several modules share. No test may modify their files."""

import functools
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from helpers import write_images

from dakb_mm import Predictor
from dakb_mm.apis import load_config, train
from dakb_mm.apis.export import onnx_export
from dakb_mm.checkpoints import read_checkpoint
from dakb_mm.evaluation.functional.calibration import Calibration
from dakb_mm.models.backbones import siglip


@pytest.fixture(scope="session")
def joined_run(tmp_path_factory):
    """The default recipe on two tiny ViTs, with a zero-shot prior. ``../images`` is its data."""
    directory = tmp_path_factory.mktemp("joined")
    model_args = {"embed_dim": 128, "depth": 1, "num_heads": 2}
    timm_config = siglip.TIMM_CONFIG | {"model_args": model_args}
    options = {
        "model.branches.dinov2.backbone.model_name": "test_vit",
        "model.branches.siglip.backbone.timm_config": timm_config,
        "precision": "full",
    }
    for name in ("dinov2", "siglip"):
        options[f"model.branches.{name}.backbone.pretrained"] = False
        options[f"model.branches.{name}.head.reduced_channels"] = 8
    cfg = load_config(
        "dakb_best_own",
        data_root=write_images(directory / "images", {"": 8}),
        work_dir=directory / "run",
        image_size=32,
        options=options,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(siglip, "encode_class_names", lambda names: torch.randn(len(names), 128))
        checkpoint = read_checkpoint(train(cfg).checkpoint)
    # The fit may give random text embeddings no weight, and the prior must affect the logits.
    assert checkpoint.weights["head.fc.name_vectors"].any()
    checkpoint.weights["head.fc.name_gain"].fill_(2)
    checkpoint.write()
    return directory / "run"


def copy_with_temperature(work_dir, destination):
    checkpoint = read_checkpoint(shutil.copytree(work_dir, destination))
    calibration = Calibration(temperature=0.4, sample_count=100, error_after=1.0, error_before=9.0)
    evaluation = replace(checkpoint.record.evaluation, calibration=calibration)
    record = replace(checkpoint.record, evaluation=evaluation)
    replace(checkpoint, record=record).write()
    return destination


@pytest.fixture(scope="session")
def calibrated_run(dakb_run, tmp_path_factory):
    """``dakb_run`` with a temperature of 0.4."""
    return copy_with_temperature(dakb_run, tmp_path_factory.mktemp("calibrated") / "run")


@pytest.fixture(scope="session")
def calibrated_pyramid_run(pyramid_run, tmp_path_factory):
    """``pyramid_run``, which has a refinement pass, with a temperature of 0.4."""
    return copy_with_temperature(pyramid_run, tmp_path_factory.mktemp("calibrated") / "run")


@pytest.fixture(scope="session")
def cached_trace():
    """A context manager in which an export reuses a work dir's trace, which takes seconds."""
    trace = onnx_export._trace
    programs = {}

    @contextmanager
    def use_cached_trace(work_dir):
        def trace_once(*args):
            if work_dir not in programs:
                programs[work_dir] = trace(*args)
            return programs[work_dir]

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(onnx_export, "_trace", trace_once)
            yield

    return use_cached_trace


@pytest.fixture(scope="session")
def get_onnx_path(cached_trace, tmp_path_factory):
    """A function that exports a work dir's model once, and returns the file's path."""

    @functools.cache
    def export(work_dir, **kwargs):
        path = tmp_path_factory.mktemp("onnx") / "model.onnx"
        with cached_trace(work_dir):
            onnx_export.export_onnx(Predictor(work_dir, precision="full"), path, **kwargs)
        return path

    return export
