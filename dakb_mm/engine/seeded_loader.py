"""A loader with persistent workers whose random transforms are reproducible on resuming."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from mmengine.dataset import worker_init_fn
from torch.utils.data import DataLoader, Dataset, IterableDataset


class SeededLoader:
    """Yields another loader's batches. Each is seeded by ``seed`` and its index alone.

    The result does not depend on which worker loads a batch, or on the number of workers.
    """

    def __init__(self, source: DataLoader) -> None:
        self.seed: Sequence[int] = (0,)
        self._source = source
        self._loader = source
        if isinstance(source.dataset, IterableDataset) or source.batch_sampler is None:
            return
        # mmengine's worker_init_fn only seeds the worker, and here each batch is seeded anyway.
        is_stock = getattr(source.worker_init_fn, "func", None) is worker_init_fn
        copied = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "timeout")
        self._loader = DataLoader(
            _BatchDataset(source.dataset),
            batch_size=None,
            sampler=_SeededSampler(self),
            collate_fn=source.collate_fn,
            worker_init_fn=None if is_stock else source.worker_init_fn,
            # Starting workers must not consume the model's random numbers.
            generator=torch.Generator(),
            **{name: getattr(source, name) for name in copied},
        )

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)

    def close(self) -> None:
        """Stop the workers. The cycle collector would wait five seconds for each of them."""
        self._loader = self._source

    def iterate_seeded_batches(self) -> Iterator[tuple[int, list[int]]]:
        """Yield the seed and the dataset indices of each batch."""
        for index, batch in enumerate(self._source.batch_sampler or ()):
            yield derive_seed(*self.seed, index), list(batch)


def derive_seed(*entropy: int) -> int:
    """Hash integers to one 32-bit seed."""
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


class _SeededSampler:
    def __init__(self, loader: SeededLoader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:
        return self._loader.iterate_seeded_batches()


class _BatchDataset(Dataset):
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, seeded_batch: tuple[int, list[int]]) -> list[Any]:
        seed, indices = seeded_batch
        with fork_rng(seed):
            return [self._dataset[index] for index in indices]


@contextmanager
def fork_rng(seed: int) -> Iterator[None]:
    """Seed the CPU generators of Python, NumPy and torch, and restore them on exit."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
