import gc
import os
import zlib
from pathlib import Path

# No test may reach the hub, or depend on weights that this machine has cached. The hub client reads
# these once, on import.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_CACHE"] = str(Path(__file__).parent / "no_hub_cache")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The models are tiny, and threads that wait for a busy core make them many times slower.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch
from helpers import (
    HOSTILE_CLASSES,
    InterruptAtEpoch,
    build_closed_form_config,
    build_tiny_config,
    build_tiny_pyramid_config,
    write_images,
)
from hypothesis import settings
from mmengine.registry import init_default_scope

from dakb_mm.apis import train
from dakb_mm.models.backbones import siglip

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    # mmengine collects garbage for each dataset that it builds. Excluding the imported libraries'
    # objects saves about half a second each time.
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    torch.manual_seed(0)  # For shared fixtures, which must not depend on the tests before them.
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def skip_config_formatting():
    """Leave mmengine's config text unformatted, since yapf takes half the time of a tiny run.

    The tests that start a subprocess still format it.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mmengine.config.config.FormatCode", lambda text, **_: (text, False))
        yield


@pytest.fixture(autouse=True)
def reset_seed_and_scope():
    torch.manual_seed(0)
    init_default_scope("mmpretrain")


@pytest.fixture
def encoded_class_names(monkeypatch):
    """A text tower for ``TINY_DEFAULT``. The result lists the names that it has been given."""

    def encode_class_names(names):
        encoded.extend(names)
        generators = (torch.Generator().manual_seed(zlib.crc32(name.encode())) for name in names)
        return torch.stack([torch.randn(32, generator=generator) for generator in generators])

    encoded = []
    monkeypatch.setattr(siglip, "encode_class_names", encode_class_names)
    return encoded


@pytest.fixture(scope="session")
def image_root(tmp_path_factory):
    """Three classes in train/, val/ and test/. Tests that change files make their own."""
    return write_images(tmp_path_factory.mktemp("photos"), {"train": 4, "val": 2, "test": 3})


@pytest.fixture(scope="session")
def real_data():
    default = Path(__file__).parent.parent.parent / "shared" / "data"
    root = Path(os.environ.get("DAKB_TEST_DATA", default))
    if not root.is_dir():
        pytest.skip("no real data: point DAKB_TEST_DATA at it (see CONTRIBUTING.md)")
    return root.resolve()


@pytest.fixture(scope="session")
def hostile_image_root(tmp_path_factory):
    """Classes whose names must stay text, and one test image under the wrong label."""
    root = tmp_path_factory.mktemp("odd")
    write_images(root, {"train": 4, "val": 2, "test": 2}, HOSTILE_CLASSES)
    first, second = (root / "test" / name for name in HOSTILE_CLASSES[:2])
    (first / "0.png").rename(second / "<i>wrong.png")
    return root


@pytest.fixture(scope="session")
def dakb_run(hostile_image_root, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp("dakb")
    options = {"train_cfg.stage1_epochs": 12, "train_cfg.max_epochs": 12}
    options |= {"model.head.reduced_channels": 16, "default_hooks.checkpoint.interval": 12}
    train(build_tiny_config(hostile_image_root, work_dir, options))
    return work_dir


@pytest.fixture(scope="session")
def stopped_run(image_root, tmp_path_factory):
    """Interrupted in stage 2, after 3 of 4 epochs. Tests that resume it make a copy."""
    work_dir = tmp_path_factory.mktemp("stopped")
    with pytest.raises(KeyboardInterrupt):
        train(build_tiny_config(image_root, work_dir), hooks=[InterruptAtEpoch(3)])
    return work_dir


@pytest.fixture(scope="session")
def pyramid_run(hostile_image_root, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp("pyramid")
    train(build_tiny_pyramid_config(hostile_image_root, work_dir))
    return work_dir


@pytest.fixture(params=["dakb_run", "pyramid_run"])
def either_run(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def closed_form_run(tmp_path_factory):
    """Twelve images of each class, with no split, and one of them under the wrong label."""
    root = write_images(tmp_path_factory.mktemp("all"), {"": 12}, HOSTILE_CLASSES)
    (root / HOSTILE_CLASSES[0] / "0.png").rename(root / HOSTILE_CLASSES[1] / "wrong.png")
    work_dir = tmp_path_factory.mktemp("direct")
    train(build_closed_form_config(root, work_dir))
    return work_dir
