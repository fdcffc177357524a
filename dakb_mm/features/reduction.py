"""Initialises a new model's channel reductions and descriptor means from a sample of images."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from mmengine.dist import broadcast
from torch import Tensor, nn
from tqdm import tqdm

from ..models import contract
from ..models.contract import Classifier
from ..models.utils.channel_reduction import ChannelReduction
from ..models.utils.standardization import Standardization
from .batching import iterate_batched, raise_if_error

MAX_REDUCTION_IMAGES = 512
_MAX_MEAN_IMAGES = 128


@torch.no_grad()
def fit_reductions(
    model: Classifier, load: Callable[[int], Tensor], image_count: int, sample_size: int, seed: int
) -> list[str]:
    """Fit each channel reduction that is not fitted yet, on a random sample of images.

    A pooling neck then gets its descriptor's mean, which a frozen neck would not update itself.

    Args:
        model: The classifier.
        load: Returns the ``(3, H, W)`` pixels of the image with this index.
        image_count: The number of images to sample from.
        sample_size: The maximum number of images to use.
        seed: Selects the sample.

    Returns:
        A log line for each reduction that was fitted.
    """
    generator = torch.Generator().manual_seed(seed)
    sample = torch.randperm(image_count, generator=generator)[:sample_size].tolist()
    reductions = contract.find_modules(model, ChannelReduction)
    unfitted = [module for module in reductions if not module.is_fitted]
    lines = []
    for reduction, moment in _sum_inputs(model, unfitted, _compute_moments, load, sample).items():
        energy = reduction.fit(moment)
        broadcast(reduction.weight.data)
        lines.append(
            f"Fitted the reduction from {len(moment)} to {len(reduction.weight)} channels on "
            f"{len(sample)} training images: it keeps {energy:.0%} of their energy."
        )

    sample = sample[:_MAX_MEAN_IMAGES]
    standardizations = contract.find_modules(model, Standardization)
    unfitted = [module for module in standardizations if not module.steps]
    for standardization, total in _sum_inputs(model, unfitted, iter, load, sample).items():
        standardization.fit(total / len(sample))
        broadcast(standardization.centre)
    return lines


def _compute_moments(maps: Tensor) -> Iterable[Tensor]:
    return (columns @ columns.mT for columns in maps.flatten(2).float())


def _sum_inputs(
    model: Classifier,
    modules: list[Any],
    compute_terms: Callable[[Tensor], Iterable[Tensor]],
    load: Callable[[int], Tensor],
    sample: list[int],
) -> dict[Any, Tensor]:
    """Return, for each module, the float64 sum of ``compute_terms`` of its input batches."""
    totals = {module: torch.zeros(()).double() for module in modules}
    if not (totals and sample):
        return {}

    def accumulate_terms(module: nn.Module, inputs: tuple[Tensor]) -> None:
        for term in compute_terms(inputs[0]):
            totals[module] = totals[module] + term.cpu().double()

    def run_first_pass(images: Tensor) -> Tensor:
        return model.head.pre_logits(model.extract_feat(images))

    with ExitStack() as hooks:
        for module in modules:
            hooks.callback(module.register_forward_pre_hook(accumulate_terms).remove)
        results = iterate_batched(model, run_first_pass, sample, load, thread_count=1)
        for result in tqdm(results, "Preparing the model", len(sample), unit="image", delay=1):
            raise_if_error(result)
    return totals
