"""Enumerates the views of each image under a pipeline whose only random step is a flip."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mmcv.transforms import CenterCrop, RandomFlip, Resize
from mmengine.dataset import BaseDataset, Compose
from mmpretrain.datasets.transforms import EfficientNetCenterCrop, PackInputs
from mmpretrain.models import ClsDataPreprocessor
from torch import Tensor

from ..datasets.base import get_image_records
from ..datasets.transforms import is_deterministic
from ..images import ImageRecord, inspect_images
from .fingerprint import compute_fingerprint


def find_cache_obstacle(dataset: Any, preprocessor: Any, training: bool) -> str | None:
    """Return the reason why a dataset's embeddings cannot be cached, or None if they can."""
    if type(preprocessor) is not ClsDataPreprocessor:
        return f"{type(preprocessor).__name__} may be random"
    if training and (preprocessor.batch_augments is not None or preprocessor.to_onehot):
        return "the data preprocessor mixes images or labels (Mixup, CutMix or to_onehot)"
    if not isinstance(dataset, BaseDataset) or any(
        getattr(type(dataset), method) is not getattr(BaseDataset, method)
        for method in ("__getitem__", "prepare_data")
    ):
        return f"{type(dataset).__name__} prepares its samples in its own way"
    steps = dataset.pipeline.transforms
    for step in steps:
        if type(step) is not RandomFlip and not is_deterministic(type(step)):
            return f"{type(step).__name__} may be random"
    if not any(map(_has_fixed_output_size, steps)) or type(steps[-1]) is not PackInputs:
        return "the pipeline does not pack images of one size"
    if len(get_image_records(dataset)) != len(dataset):
        return "the images are not local files"
    return None


def _has_fixed_output_size(step: Any) -> bool:
    if isinstance(step, Resize):
        return step.scale is not None and not step.keep_ratio
    return isinstance(step, CenterCrop | EfficientNetCenterCrop)


def _enumerate_outcomes(step: Any) -> Iterator[tuple[float, list]]:
    """Yield each outcome of a step, as its probability and the equivalent deterministic steps."""
    if not isinstance(step, RandomFlip):
        yield 1.0, [step]
        return
    directions = [step.direction] if isinstance(step.direction, str) else step.direction
    probabilities = step.prob
    if not isinstance(probabilities, list):
        probabilities = [step.prob / len(directions)] * len(directions)
    yield 1 - sum(probabilities), []
    for probability, direction in zip(probabilities, directions, strict=True):
        yield probability, [RandomFlip(1.0, direction)]


class Views:
    """Enumerates every flip of every image, as row ``image_index * views_per_image + view``.

    Args:
        images: The images.
        steps: The pipeline.
        dataset: The dataset that the images are of, if its steps need more than their sources.
    """

    def __init__(
        self, images: Sequence[ImageRecord], steps: list[Any], dataset: Any = None
    ) -> None:
        self._images = images
        self._dataset = dataset
        self._probabilities = []
        self._pipelines = []
        for outcome in itertools.product(*map(_enumerate_outcomes, steps)):
            probability = math.prod(factor for factor, _ in outcome)
            if probability > 0:
                self._probabilities.append(probability)
                self._pipelines.append(Compose([step for _, steps in outcome for step in steps]))
        self.views_per_image = len(self._pipelines)

    @classmethod
    def from_dataset(cls, dataset: BaseDataset) -> "Views":
        """Enumerate the views of a dataset under its own pipeline."""
        return cls(get_image_records(dataset), dataset.pipeline.transforms, dataset)

    def __len__(self) -> int:
        return len(self._images) * self.views_per_image

    def _get_data_info(self, image_index: int) -> dict:
        if self._dataset is None:
            return {"img_path": self._images[image_index].source}
        return self._dataset.get_data_info(image_index)

    def load_pixels(self, row: int) -> Tensor:
        """Return the ``(3, H, W)`` pixels of a view."""
        image_index, view = divmod(row, self.views_per_image)
        return self._pipelines[view](self._get_data_info(image_index))["inputs"]

    def draw_rows(self, image_indices: list[int], rng: np.random.Generator) -> list[int]:
        """Return the row of one randomly drawn view of each image."""
        views = rng.choice(self.views_per_image, len(image_indices), p=self._probabilities)
        return [
            image_index * self.views_per_image + int(view)
            for image_index, view in zip(image_indices, views, strict=True)
        ]

    def get_data_sample(self, row: int) -> Any:
        """Return the row's label and path, without reading the image."""
        pack = self._pipelines[0].transforms[-1]
        return pack(self._get_data_info(row // self.views_per_image))["data_samples"]

    @functools.cached_property
    def keys(self) -> list[str]:
        """For each row, a cache key that changes whenever its pixels could."""
        views = [
            compute_fingerprint([(type(step), vars(step)) for step in pipeline.transforms[:-1]])
            for pipeline in self._pipelines
        ]
        identities = inspect_images(self._images)
        return [identity.digest + view[:16] for identity in identities for view in views]
