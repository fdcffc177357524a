"""Benchmarks prediction and data loading on JPEG files.

Each ``measure_`` function yields a header row, and then rows of formatted values.
"""

import functools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from mmengine.dataset import Compose
from mmengine.registry import DefaultScope
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from ...apis import load_config
from ...datasets.transforms import Preprocessing
from ...engine.fast_path import FastPath
from ...features import compute_batched
from ...models import contract
from ...models.config import list_branches
from ...utils.devices import format_dtype, get_half_dtype
from .measurement import Workload, measure_median_seconds
from .pooling_tables import BenchmarkSettings, TableRows

_SMALL_SIZE = (500, 375)
_LARGE_SIZE = (6000, 4000)


@contextmanager
def _create_temporary_jpeg(size: tuple[int, int]) -> Iterator[str]:
    """Write blurred noise with some grain, which compresses about as well as a photograph."""
    rng = np.random.default_rng(0)
    scene = Image.fromarray(rng.integers(0, 245, (60, 80, 3), dtype=np.uint8)).resize(size)
    grain = rng.integers(0, 10, (*size[::-1], 1), dtype=np.uint8)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "image.jpg")
        Image.fromarray(np.asarray(scene).clip(0, 245) + grain).save(path, quality=90)
        yield str(path)


def _measure_after_warm_up(workloads: dict[str, Workload], repeats: int) -> dict[str, float]:
    measure_median_seconds(workloads, 1)
    return measure_median_seconds(workloads, repeats)


def measure_prediction(settings: BenchmarkSettings) -> TableRows:
    """Measure prediction throughput in each backbone precision, at each config's image size."""
    yield ["config", "backbone in", "images a second", "against float32"]
    for config_name in ("dakb_best_cub", "dakb_vgg16_cub"):
        cfg = load_config(config_name)
        for branch in list_branches(cfg.model):
            branch.backbone.pretrained = False
        model = contract.build_model(cfg.model).to(settings.device)
        preprocessing = Preprocessing(cfg.test_dataloader.dataset.pipeline, "draft")
        with _create_temporary_jpeg(_SMALL_SIZE) as path:
            paths = [path] * settings.batch_size
            predict = functools.partial(_predict_images, model, preprocessing, paths)
            workloads: dict[str, Workload] = {
                format_dtype(dtype): functools.partial(predict, dtype)
                for dtype in (None, get_half_dtype(settings.device))
            }
            contract.choose_precision(model, settings.device, "auto")
            if contract.get_frozen_precision(model) == "int8":
                workloads["int8"] = functools.partial(predict, None, use_int8=True)
            timings = _measure_after_warm_up(workloads, settings.repeats)
        for precision, seconds in timings.items():
            speedup = timings["float32"] / seconds
            yield [config_name, precision, f"{len(paths) / seconds:.1f}", f"{speedup:.2f}"]


def _predict_images(
    model: contract.Classifier,
    preprocessing: Preprocessing,
    paths: list[str],
    dtype: torch.dtype | None,
    use_int8: bool = False,
) -> None:
    contract.set_frozen_precision(model, dtype, use_int8)
    compute_batched(model, model, paths, load=preprocessing.pixels)


class _RepeatedImageDataset(Dataset):
    def __init__(self, pipeline: Compose, path: str, length: int) -> None:
        self._pipeline = pipeline
        self._path = path
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._pipeline({"img_path": self._path})["inputs"]


def measure_data_loading(settings: BenchmarkSettings) -> TableRows:
    """Measure data loader throughput with MMPretrain's decoder and with this package's."""
    cfg = load_config("dakb_vgg16_cub", image_size=settings.image_size)
    transforms = cfg.test_dataloader.dataset.pipeline
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        pipelines = {
            "upstream": Compose(transforms),
            "custom": Compose(Preprocessing(transforms, "draft").steps),
        }
    batch_bytes = settings.batch_size * 3 * settings.image_size**2
    worker_count = FastPath.from_config({"device": str(settings.device)}).count_workers(batch_bytes)
    image_count = settings.batch_size * max(worker_count, 1)
    yield ["photo", "workers", "images a second, MM's decoder", "ours", "ratio"]
    for width, height in (_SMALL_SIZE, _LARGE_SIZE):
        with _create_temporary_jpeg((width, height)) as path:
            workloads: dict[str, Workload] = {}
            for name, pipeline in pipelines.items():
                loader = DataLoader(
                    _RepeatedImageDataset(pipeline, path, image_count),
                    settings.batch_size,
                    num_workers=worker_count,
                    persistent_workers=worker_count > 0,
                )
                workloads[name] = functools.partial(list, loader)
            timings = _measure_after_warm_up(workloads, settings.repeats)
        throughputs = [f"{image_count / seconds:.1f}" for seconds in timings.values()]
        speedup = timings["upstream"] / timings["custom"]
        yield [f"{width} x {height}", str(worker_count), *throughputs, f"{speedup:.2f}"]
