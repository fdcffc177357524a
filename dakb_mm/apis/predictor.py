"""Predicts classes and embeddings for images, with a trained model."""

import functools
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..checkpoints import read_checkpoint
from ..datasets.transforms import Preprocessing
from ..evaluation.multi_label import describe_model_calibration
from ..features.batching import BatchFunction, iterate_batched, raise_if_error
from ..fit.selective_prediction import AcceptanceRule, fit_acceptance_rule
from ..images import ImageSource, UnusableImageError
from ..models.contract import Classifier, require_single_label
from ..models.inference import InferenceOutput
from ..utils.devices import choose_device
from ..utils.errors import UserError
from .closed_form import get_cross_validation
from .inputs import Images, iterate_images
from .model import build_inference_model, build_trained_network


@dataclass
class Prediction:
    """The prediction for one image.

    Attributes:
        top: Class names with their probabilities, best first. It is empty if ``error`` is set.
        error: Why the image could not be used, if it could not.
        unfamiliar: Whether the image is out of distribution (OOD). None if the model has no OOD
            detector, since it was trained without the closed-form fit.
        source: The image as it was given, or its path if a directory was given.
        margin: The difference of the two highest logits, after the temperature.
        decision: ``'accept'`` or ``'review'``, if a precision was requested.
    """

    top: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    unfamiliar: bool | None = None
    source: ImageSource | None = field(default=None, compare=False)
    margin: float = 0.0
    decision: str | None = None

    @property
    def label(self) -> str | None:
        """The most probable class."""
        return next(iter(self.top), None)


class Predictor:
    """Runs a trained model on one image, a sequence of images or a directory.

    An image is a path, bytes, an open file, a PIL image, or a uint8 array or tensor.

    Args:
        source: A work dir, a checkpoint, an exported directory or a hub id.
        device: The default is a GPU if there is one.
        batch_size: The default suits the device and the image size.
        precision: ``'auto'`` runs the backbone in 8 or 16 bits where the device is faster that way,
            and ``'full'`` keeps float32.

    Attributes:
        path: The checkpoint that was read.
        record: What it stores beside the weights.
        classes: The class names.
        inference_model: The inference graph.
        preprocessing: The test pipeline.
        cross_validation: The result of the closed-form fit, if that produced the classifier.
        losses: The training loss of each step.
        steps_per_epoch: The number of steps in an epoch.
    """

    def __init__(
        self,
        source: str | Path,
        device: str | None = None,
        batch_size: int | None = None,
        precision: str = "auto",
    ) -> None:
        self.device = choose_device(device)
        self.batch_size = batch_size
        self.precision = precision
        checkpoint = read_checkpoint(source)
        self.path = Path(checkpoint.path)
        self.record = checkpoint.require_record()
        network = build_trained_network(checkpoint, self.device, precision)
        self.inference_model = build_inference_model(network, self.record.evaluation)
        metadata = self.record.metadata
        self.preprocessing = Preprocessing(**(metadata.preprocessing_config or {}))
        self.classes = metadata.classes or tuple(map(str, range(network.head.num_classes)))
        self.cross_validation = get_cross_validation(self.record.evaluation)

        history = checkpoint.content.get("message_hub", {}).get("log_scalars", {}).get("train/loss")
        self.losses: list[float] = [] if history is None else history.data[0].tolist()
        meta = checkpoint.content["meta"]
        self.steps_per_epoch = meta.get("iter", 0) / max(meta.get("epoch", 0), 1)

    @property
    def network(self) -> Classifier:
        """The MMPretrain classifier."""
        return self.inference_model.network

    @property
    def warnings(self) -> list[str]:
        """Whether the model is unfinished, and whether its probabilities are calibrated."""
        return [*self.record.state.warnings, describe_model_calibration(self.record)]

    @property
    def is_multi_label(self) -> bool:
        """Whether each class has a probability of its own, so that they need not sum to 1."""
        return self.inference_model.is_multi_label

    def resolve_top_k(self, top_k: int | None, default: int = 5) -> int:
        """Return ``top_k`` or, for None, ``default``. A multi-label model gives every class."""
        if top_k is not None:
            return top_k
        return len(self.classes) if self.is_multi_label else default

    def predict(
        self,
        images: Images,
        top_k: int | None = None,
        flip: bool = False,
        accept: float | None = None,
    ) -> list[Prediction]:
        """Predict the class of each image, and raise ``UnusableImageError`` for an unusable one.

        Args:
            images: One image, a sequence of them or a directory.
            top_k: The number of classes in each prediction. The default is 5, or every class of a
                multi-label model.
            flip: Average each image's logits with those of its mirror image.
            accept: A precision, such as 0.98, for selective prediction. It sets each ``decision``.

        Returns:
            One prediction for each image, in order.
        """
        return list(self._iterate_predictions(images, top_k, flip, accept, is_strict=True))

    def stream(
        self,
        images: Images,
        top_k: int | None = None,
        flip: bool = False,
        accept: float | None = None,
    ) -> Iterator[Prediction]:
        """Yield the results of ``predict`` lazily, with an ``error`` for each unusable image."""
        return self._iterate_predictions(images, top_k, flip, accept, is_strict=False)

    def acceptance(self, precision: float, flip: bool = False) -> AcceptanceRule:
        """Return the rule that ``accept=precision`` applies."""
        require_single_label(self.network, "selective prediction", "leave accept out")
        if flip:
            raise UserError("accepting is calibrated on unflipped images: leave flip out")
        return fit_acceptance_rule(self.cross_validation, precision)

    def compute_logits(self, images: Images) -> Tensor:
        """Return ``(N, C)`` logits, before the temperature."""
        results = self._run(images, lambda batch: self.inference_model(batch).logits)
        logits = torch.stack([raise_if_error(result) for result in results])
        self._require_finite(logits)
        return logits

    def describe(self, images: Images) -> np.ndarray:
        """Return ``(N, D)`` unit-length embeddings, whose dot products are cosine similarities."""
        results = self._run(images, self.inference_model.extract_embeddings)
        return F.normalize(torch.stack([raise_if_error(result) for result in results])).numpy()

    def build_prediction(
        self, output: InferenceOutput, top_k: int, source: ImageSource | None = None
    ) -> Prediction:
        """Convert one image's row of the inference graph's output to a ``Prediction``."""
        if top_k < 1:
            raise UserError(f"top_k must be 1 or more, not {top_k}")
        self._require_finite(output.logits, source)
        # Several sigmoids can round to 1, so the logits give the order.
        labels = output.logits.argsort(descending=True, stable=True)
        probabilities = output.probabilities[labels]
        names = [self.classes[label] for label in labels[:top_k].tolist()]
        top_logits = self.inference_model.calibrate_logits(output.logits[labels[:2]])
        return Prediction(
            top=dict(zip(names, probabilities[:top_k].tolist(), strict=True)),
            unfamiliar=None if output.is_ood is None else bool(output.is_ood),
            source=source,
            margin=float(top_logits[0] - top_logits[-1]),
        )

    def _iterate_predictions(
        self, images: Images, top_k: int | None, flip: bool, accept: float | None, is_strict: bool
    ) -> Iterator[Prediction]:
        top_k = self.resolve_top_k(top_k)
        rule = None if accept is None else self.acceptance(accept, flip)
        pending: deque[ImageSource] = deque()  # itertools.tee would keep 57 images in memory.

        def iterate_sources() -> Iterator[ImageSource]:
            for image in iterate_images(images):
                pending.append(image)
                yield image

        compute = functools.partial(self.inference_model, flip=flip)
        for result in self._run(iterate_sources(), compute):
            source = pending.popleft()
            try:
                output = InferenceOutput(*raise_if_error(result))
                prediction = self.build_prediction(output, top_k, source)
            except UnusableImageError as error:
                if is_strict:
                    raise
                prediction = Prediction(error=str(error), source=source)
            if rule:
                is_accepted = rule.accepts(prediction.margin, prediction.unfamiliar)
                prediction.decision = "accept" if is_accepted and not prediction.error else "review"
            yield prediction

    def _require_finite(self, logits: Tensor, source: ImageSource | None = None) -> None:
        if not logits.isfinite().all():
            prefix = f"{source}: " if isinstance(source, str | os.PathLike) else ""
            raise UnusableImageError(
                f"{prefix}{self.path} gives non-finite logits, as when training has diverged: "
                "use an earlier checkpoint, or train again at a lower learning rate"
            )

    def _load_pixels(self, source: ImageSource) -> Tensor:
        try:
            return self.preprocessing.pixels(source)
        except UnusableImageError as error:
            if not isinstance(source, str | os.PathLike):
                raise
            raise UnusableImageError(f"{source}: {error}") from error

    def _run(self, images: Images, compute: BatchFunction) -> Iterator[Any]:
        sources = iterate_images(images)
        return iterate_batched(self.network, compute, sources, self._load_pixels, self.batch_size)
