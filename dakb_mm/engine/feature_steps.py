"""Training and prediction steps on the cached features of a frozen network."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_reduce, is_distributed
from mmengine.optim import OptimWrapper
from mmengine.runner import ValLoop
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..features import FeatureExtractor, Views
from ..features.batching import normalize_crops
from ..features.extractor import FeatureType
from ..models.contract import Classifier, apply_neck, extract_pass_embeddings
from .seeded_loader import fork_rng

_BATCH_NORM_IMAGE_COUNT = 128


class FeatureBatches:
    """Yields an image loader's batches in its order, with features in place of ``inputs``.

    It draws the flips itself, so that a run sees the same views with and without the cache.

    Args:
        loader: The image loader.
        extractor: Computes and caches the features.
        feature_type: Also the key of the features in each batch.
        title: Of the progress bar while the cache fills.
    """

    def __init__(
        self, loader: DataLoader, extractor: FeatureExtractor, feature_type: FeatureType, title: str
    ) -> None:
        self.dataset: Any = loader.dataset
        self.seed: Sequence[int] = (0,)
        self._loader = loader
        self._extractor = extractor
        self._feature_type = feature_type
        self._views = Views.from_dataset(self.dataset)
        extractor.fill_cache(feature_type, self._views, range(len(self._views)), title)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[dict]:
        rng = np.random.default_rng(self.seed)
        for indices in self._loader.batch_sampler or ():
            rows = self._views.draw_rows(indices, rng)
            features = self._extractor.read_batch(self._feature_type, self._views, rows)
            samples = [self._views.get_data_sample(row).to(features[0].device) for row in rows]
            yield {self._feature_type: features, "data_samples": samples}


@torch.no_grad()
def to_embedding_batch(model: Classifier, batch: dict) -> dict:
    """Convert a training batch of images to a batch of embeddings."""
    batch = model.eval().data_preprocessor(batch, True)
    embeddings = extract_pass_embeddings(model, batch["inputs"])
    return {"embeddings": (embeddings,), "data_samples": batch["data_samples"]}


@torch.no_grad()
def initialize_batch_norms(model: Classifier, loader: DataLoader, seed: int) -> None:
    """Estimate the statistics of the head's new batch norms, which stage 1 does not train."""
    layers = [layer for layer in model.head.modules() if isinstance(layer, nn.BatchNorm1d)]
    momenta = {layer: layer.momentum for layer in layers if layer.num_batches_tracked == 0}
    if not momenta:
        return
    model.eval()
    dataset: Any = loader.dataset
    for layer in momenta:
        layer.train()
        layer.momentum = None  # Selects a cumulative average.
    with fork_rng(seed):
        sample = torch.randperm(len(dataset))[:_BATCH_NORM_IMAGE_COUNT]
        for indices in sample.split(loader.batch_size or 16):
            crops = [dataset[index]["inputs"] for index in indices.tolist()]
            model.head.pre_logits(model.extract_feat(normalize_crops(model, crops)))
    for layer, momentum in momenta.items():
        layer.eval()
        layer.momentum = momentum


def is_feature_batch(batch: Any) -> bool:
    """Return whether a batch holds features in place of images."""
    return isinstance(batch, dict) and ("embeddings" in batch or "maps" in batch)


def compute_pass_logits(model: Classifier, batch: dict) -> Tensor:
    """Return ``(B, passes, C)`` logits for a batch of features."""
    if "embeddings" in batch:
        return model.head.fc(batch["embeddings"][0])
    return model.head(apply_neck(model, batch["maps"]))[:, None]


def run_train_step(model: Classifier, batch: dict, wrapper: OptimWrapper) -> dict[str, Tensor]:
    """Take one optimiser step on a batch of features, and return the values to log.

    No ``requires_grad`` flag changes and the DDP wrapper is bypassed, so that wrapper and stage 2's
    optimiser, both built at the start, still cover every parameter when stage 2 begins.
    """
    model.head.fc.train()  # A standardised classifier updates its running mean.
    with wrapper.optim_context(model):
        logits = compute_pass_logits(model, batch)
        # The head's own loss, averaged over the passes.
        samples = [*batch["data_samples"]] * logits.shape[1]
        losses = model.head._get_loss(logits.transpose(0, 1).flatten(0, 1), samples)
    loss, log_vars = model.parse_losses(losses)
    hooks = []
    if is_distributed():
        weights = [weight for group in wrapper.optimizer.param_groups for weight in group["params"]]
        hooks = [
            weight.register_hook(_reduce_mean_over_ranks)
            for weight in weights
            if weight.requires_grad
        ]
    wrapper.update_params(loss)
    for hook in hooks:
        hook.remove()
    return log_vars


def _reduce_mean_over_ranks(gradient: Tensor) -> Tensor:
    gradient = gradient.clone(memory_format=torch.contiguous_format)
    all_reduce(gradient, op="mean")
    return gradient


@torch.no_grad()
def predict_batch(model: Classifier, batch: dict) -> list:
    """Return data samples with predictions, for a batch of images or of features."""
    if not is_feature_batch(batch):
        return model.test_step(batch)
    logits = compute_pass_logits(model, batch).mean(1)
    return model.head._get_predictions(logits, batch["data_samples"])


class FeatureValLoop(ValLoop):
    """Validates on ``FeatureBatches``."""

    def run_iter(self, idx: int, data_batch: Any) -> None:
        runner: Any = self.runner
        runner.call_hook("before_val_iter", batch_idx=idx, data_batch=data_batch)
        outputs = predict_batch(runner.unwrapped_model, data_batch)
        self.evaluator.process(data_samples=outputs, data_batch=data_batch)
        runner.call_hook("after_val_iter", batch_idx=idx, data_batch=data_batch, outputs=outputs)
