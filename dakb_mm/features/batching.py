"""The one loop that runs a frozen model over images, loading them in threads."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ..images import UnusableImageError
from ..models.contract import Classifier
from ..utils.devices import report_out_of_memory

# Maps normalised (B, 3, H, W) images to a tensor, or to a tuple of tensors and None.
BatchFunction = Callable[[Tensor], Any]
# A CPU gains nothing from larger batches, and loses time mapping their activations.
_CPU_BATCH_PIXELS = 4 * 224**2
_DEFAULT_BATCH_SIZE = 32


def compute_batched(
    model: Classifier, compute: BatchFunction, images: Iterable[Any], **kwargs: Any
) -> Tensor:
    """Stack the results of ``iterate_batched``, raising the error of any unusable image."""
    results = iterate_batched(model, compute, images, **kwargs)
    return torch.stack([raise_if_error(result) for result in results])


def raise_if_error(result: Any) -> Any:
    """Return a result of ``iterate_batched``, or raise it if it is an error."""
    if isinstance(result, UnusableImageError):
        raise result
    return result


def iterate_batched(
    model: Classifier,
    compute: BatchFunction,
    images: Iterable[Any],
    load: Callable[[Any], Tensor] = torch.as_tensor,
    batch_size: int | None = None,
    thread_count: int | None = None,
) -> Iterator[Any]:
    """Apply ``compute`` to batches of images, without gradients.

    Args:
        model: Supplies the data preprocessor and the device. It is put in eval mode.
        compute: Maps normalised ``(B, 3, H, W)`` images to a tensor or a tuple of tensors.
        images: Anything that ``load`` takes. They are read lazily, one batch ahead.
        load: Returns an image's ``(3, H, W)`` pixels, as a pipeline packs them.
        batch_size: The maximum batch size. A CPU takes smaller batches of large images.
        thread_count: For ``load``; by default one for each core. 1 keeps a random ``load`` seeded.

    Yields:
        For each image in order, its row of the result on the CPU, or its ``UnusableImageError``.
    """
    with ThreadPoolExecutor(thread_count or count_available_cores()) as pool:
        batches = split_into_batches(images, batch_size or get_max_batch_size(model))
        submitted = ([pool.submit(load, source) for source in batch] for batch in batches)
        futures = next(submitted, [])
        while futures:
            loaded = [_get_result_or_error(future) for future in futures]
            futures = next(submitted, [])
            crops = [item for item in loaded if isinstance(item, Tensor)]
            groups = _group_by_shape(model, crops)
            results = (row for group in groups for row in _run_batch(model, compute, group))
            yield from (next(results) if isinstance(item, Tensor) else item for item in loaded)


def split_into_batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """Yield lists of ``size`` items, lazily. The last may be shorter."""
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def count_available_cores() -> int:
    """Return the cores that this process may use, divided among the machine's ranks."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max((cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)


def normalize_crops(model: Classifier, crops: list[Tensor]) -> Tensor:
    """Return the network's ``(B, 3, H, W)`` input, on its device, for crops of one size."""
    return model.data_preprocessor({"inputs": torch.stack(crops)})["inputs"]


def set_max_batch_size(model: Classifier, batch_size: int) -> None:
    """Limit the batch size of every frozen pass of this model."""
    vars(model)["frozen_batch_size"] = batch_size


def get_max_batch_size(model: Classifier) -> int:
    """Return the limit from ``set_max_batch_size``, or the default."""
    return vars(model).get("frozen_batch_size", _DEFAULT_BATCH_SIZE)


def _get_result_or_error(future: Future) -> Tensor | UnusableImageError:
    try:
        return future.result()
    except UnusableImageError as error:
        return error


def _group_by_shape(model: Classifier, crops: list[Tensor]) -> Iterator[list[Tensor]]:
    is_cpu = model.data_preprocessor.device.type == "cpu"
    # Padding crops to one size would make a prediction depend on the rest of its batch.
    for shape, group in itertools.groupby(crops, lambda crop: crop.shape):
        size = max(_CPU_BATCH_PIXELS // shape[1:].numel(), 1) if is_cpu else len(crops)
        yield from split_into_batches(group, size)


@torch.no_grad()
def _run_batch(model: Classifier, compute: BatchFunction, crops: list[Tensor]) -> Iterable[Any]:
    if model.training:  # A hook may have called train() since the last batch.
        model.eval()
    with report_out_of_memory(
        f"on a batch of {len(crops)} images: lower `batch_size` or, in training, "
        "train_dataloader.batch_size"
    ):
        results = compute(normalize_crops(model, crops))
    if isinstance(results, Tensor):
        return results.cpu()
    columns = ([None] * len(crops) if column is None else column.cpu() for column in results)
    return zip(*columns, strict=True)
