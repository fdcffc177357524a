"""The closed-form fit as a scikit-learn estimator."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from ..checkpoints import Checkpoint, ModelRecord, TrainingState, read_checkpoint
from ..datasets.custom.own_images import read_image_table
from ..evaluation.class_prior import ClassPrior
from ..evaluation.functional.intervals import Estimate
from ..features import FeatureExtractor
from ..features.cache import CACHE_DIRECTORY_NAME
from ..fit import Rows, active_learning, map_blocks
from ..images import ImageRecord, require_decodable_images, split_images
from ..models import contract
from ..ops.zero_shot import compute_zero_shot_probabilities
from ..utils.errors import UserError, require_at_least
from ..utils.files import OutputManifest
from .closed_form import fit_model, get_cross_validation, score_cross_validation
from .config import load_config
from .diagnostics import (
    ClassMetrics,
    LabelErrorCandidate,
    compute_class_metrics,
    describe_diagnostics,
    find_label_errors,
)
from .inputs import Images, iterate_images, parse_groups, parse_labels
from .model import (
    build_inference_model,
    build_pretrained_extractor,
    build_trained_extractor,
    build_trained_network,
    merge_weights,
)
from .model_card import write_model_directory

_EXTRACTOR_PARAMETERS = ("config", "options", "device", "image_size", "precision", "work_dir")


class PhotoClassifier(ClassifierMixin, BaseEstimator):
    """Classifies images with a frozen network and a closed-form ridge fit.

    An image is a path, bytes, an open file, a PIL image, or a uint8 array or tensor. Many images
    are a sequence of those, a table's column, or a directory. Each image goes through the network
    once, and its embedding is then cached on disk for this estimator and its clones.

    Args:
        config: A shipped config's name, a config file, or a trained model whose network to use.
        options: Changes to the config, as for ``--cfg-options``.
        device: The default is a GPU if there is one.
        image_size: The side of the network's input, if not the config's.
        precision: ``'auto'`` for the device's fastest, or ``'full'`` for float32.
        class_prior: The class frequencies among new images: ``'equal'``, ``'training'``, or a dict.
            The default is the config's, which is ``'equal'``.
        use_names: False disables the zero-shot prior from the text embeddings of the labels.
        work_dir: Cache the embeddings in this directory, for later programs too.

    Attributes:
        classes_: The labels, in the order of ``predict_proba``'s columns.
        expected_accuracy_: The cross-validated accuracy as a fraction, with its 95% interval. For
            class-imbalanced data it is the mean over classes. None if it cannot be measured.
        class_figures_: For each label, its image count and its cross-validated accuracy.
        label_suspects_: The label-error candidates among the training images, most likely first.
        notes_: Diagnostics to read beside those metrics.
        classifier_: The fitted linear layer.
        inference_model_: The inference graph, with that classifier.
        record_: What ``save`` stores beside the weights.
    """

    expected_accuracy_: Estimate | None
    class_figures_: dict[Any, ClassMetrics]
    label_suspects_: list[LabelErrorCandidate]

    def __init__(
        self,
        config: str | Path = "dakb_best_own",
        options: dict[str, Any] | None = None,
        device: str | None = None,
        *,
        image_size: int | None = None,
        precision: str = "auto",
        class_prior: ClassPrior | None = None,
        use_names: bool = True,
        work_dir: str | Path | None = None,
    ) -> None:
        self.config = config
        self.options = options
        self.device = device
        self.image_size = image_size
        self.precision = precision
        self.class_prior = class_prior
        self.use_names = use_names
        self.work_dir = work_dir
        # Clones share this, so that cross-validation builds the network and reads each image once.
        self._extractors: dict[str, FeatureExtractor] = {}
        self._fitted_extractor: FeatureExtractor | None = None
        self._selected_digests: set[str] = set()

    def __sklearn_clone__(self) -> "PhotoClassifier":
        clone = type(self)(**copy.deepcopy(self.get_params(deep=False)))
        clone._extractors = self._extractors
        return clone

    @property
    def selected_digests(self) -> set[str]:
        """The digests of the images that ``suggest`` has sampled actively, and not at random."""
        return self._selected_digests

    @property
    def extractor(self) -> FeatureExtractor:
        """The feature extractor for the present parameters, which is built on first use."""
        if self._extractor_key not in self._extractors:
            self._extractors.clear()  # A network takes most of a gigabyte.
            self._set_extractor(self._build_extractor())
        return self._extractors[self._extractor_key]

    @property
    def _extractor_key(self) -> str:
        return repr([getattr(self, name) for name in _EXTRACTOR_PARAMETERS])

    @property
    def _cache_directory(self) -> Path | None:
        return Path(self.work_dir).expanduser() / CACHE_DIRECTORY_NAME if self.work_dir else None

    def _set_extractor(self, extractor: FeatureExtractor) -> None:
        if extractor.cache_directory is None:
            extractor.use_temporary_cache()
        self._extractors[self._extractor_key] = extractor

    def _build_extractor(self) -> FeatureExtractor:
        if Path(self.config).expanduser().is_dir() or str(self.config).endswith(".pth"):
            if self.options or self.image_size:
                raise UserError("a trained model keeps its settings: give no options or image_size")
            return self._build_checkpoint_extractor(read_checkpoint(self.config))
        cfg = load_config(self.config, image_size=self.image_size, options=self.options)
        device = self.device or cfg.get("device")
        precision = cfg.get("precision", "auto") if self.precision == "auto" else self.precision
        return build_pretrained_extractor(cfg, device, precision, self._cache_directory)

    def _build_checkpoint_extractor(self, checkpoint: Checkpoint) -> FeatureExtractor:
        network = build_trained_network(checkpoint, self.device, self.precision)
        contract.require_single_label(network, "PhotoClassifier", "use Predictor")
        return build_trained_extractor(network, checkpoint.require_record(), self._cache_directory)

    def fit(self, images: Images, labels: Any = None, groups: Any = None) -> "PhotoClassifier":
        """Fit the classifier from scratch, reusing any cached embeddings.

        Args:
            images: With no ``labels``, a directory or a table, as ``dakb train`` reads it.
            labels: A string or an integer for each image.
            groups: Each image's specimen or scene. Cross-validation holds a group out together.

        Returns:
            This estimator.
        """
        if labels is None:
            if not isinstance(images, str | os.PathLike) or groups is not None:
                raise UserError(
                    "give a label for each image, or a directory with one for each class"
                )
            table = read_image_table(Path(images).expanduser())
            return self.fit_records(split_images(table).train)
        sources = list(iterate_images(images))
        classes, names = parse_labels(labels, len(sources))
        group_names = parse_groups(groups, len(sources))
        unlabelled = self.extractor.inspect_sources(sources)
        records = []
        for image, name, group in zip(unlabelled, names, group_names, strict=True):
            is_random = image.identity.digest not in self.selected_digests
            records.append(image.copy_with_label(name, group=group, is_randomly_sampled=is_random))
        return self._fit(records, classes)

    def fit_records(self, images: Sequence[ImageRecord]) -> "PhotoClassifier":
        """Fit the classifier to image records that carry their labels and groups."""
        classes = parse_labels([image.label for image in images], len(images))[0]
        require_decodable_images(images)
        return self._fit(images, classes)

    def _fit(self, images: Sequence[ImageRecord], classes: list[Any]) -> "PhotoClassifier":
        base = self.extractor.metadata
        model_config = copy.deepcopy(base.model_config)
        for key in ("head", "data_preprocessor"):
            if "num_classes" in (model_config.get(key) or {}):
                model_config[key]["num_classes"] = len(classes)
        metadata = replace(
            base,
            model_config=model_config,
            classes=tuple(map(str, classes)),
            class_values=[] if isinstance(classes[0], str) else classes,
        )
        metadata = metadata.replace_images(replace(base.images, train=list(images)))
        result = fit_model(self.extractor, metadata, self.class_prior, self.use_names)
        record = ModelRecord(metadata, TrainingState(is_finished=True, stage=1), result.evaluation)
        return self._set_fitted_attributes(record, result.classifier)

    def _set_fitted_attributes(
        self, record: ModelRecord, classifier: nn.Module
    ) -> "PhotoClassifier":
        self._fitted_extractor = self.extractor
        self.record_ = record
        self.classifier_ = classifier
        self.inference_model_ = build_inference_model(
            self.extractor.model, record.evaluation, classifier
        )
        self.classes_ = np.array(record.metadata.class_values or record.metadata.class_names)
        labels = self.classes_.tolist()
        score = score_cross_validation(get_cross_validation(record.evaluation))
        self.expected_accuracy_ = score.estimate().to_fraction() if score else None
        self.class_figures_ = dict(zip(labels, compute_class_metrics(record), strict=True))
        self.label_suspects_ = find_label_errors(record, labels)
        self.notes_ = describe_diagnostics(record)
        return self

    def transform(self, images: Images) -> np.ndarray:
        """Return ``(N, D)`` embeddings of unit length. It needs no fit."""
        return map_blocks(F.normalize, self._extract(images)[1]).numpy()

    def predict_proba(self, images: Images) -> np.ndarray:
        """Return ``(N, C)`` calibrated probabilities, in the order of ``classes_``."""
        check_is_fitted(self)
        logits = map_blocks(self.inference_model_.apply_classifier, self._extract(images)[1])
        return self.inference_model_.compute_probabilities(logits.double()).numpy()

    def predict(self, images: Images) -> np.ndarray:
        """Return the ``(N,)`` most probable labels."""
        indices = self.predict_proba(images).argmax(1)
        return self.classes_[indices]

    def is_unfamiliar(self, images: Images) -> np.ndarray:
        """Return ``(N,)`` booleans, which are True for out-of-distribution images."""
        return self._classify(self._extract(images)[1])[1].numpy()

    def guess(self, images: Images, class_names: Sequence[str]) -> np.ndarray:
        """Return ``(N, len(class_names))`` zero-shot probabilities. It needs no fit."""
        if not contract.supports_zero_shot(self._active_extractor.model):
            raise UserError("this network cannot read names: use dakb_best_own or dakb_fast_own")
        text_embeddings = self._active_extractor.embed_class_names(class_names)

        def predict_block(embeddings: Tensor) -> Tensor:
            return compute_zero_shot_probabilities(embeddings, text_embeddings)

        return map_blocks(predict_block, self._extract(images)[1]).numpy()

    def suggest(self, images: Images, count: int) -> list[int]:
        """Select the images to label next, by active learning.

        Before any fit they are representative images that cover the pool. After one they are
        diverse uncertain images, one from each large OOD cluster, and a last fifth that is drawn at
        random. Later fits measure their accuracy only on images that were not sampled actively.

        Args:
            images: The unlabelled pool.
            count: The number of images to select.

        Returns:
            Their indices in ``images``.
        """
        require_at_least("count", count, 1)
        records, embeddings = self._extract(images)
        digests = [image.identity.digest for image in records]
        training_images = self.record_.metadata.images.train if self._fitted_extractor else []
        labelled = {image.identity.digest for image in training_images}
        # Of identical images, only the last is a candidate.
        last_indices = {digest: index for index, digest in enumerate(digests)}
        candidates = [index for digest, index in last_indices.items() if digest not in labelled]
        predictions = None
        if training_images:
            predictions = [values[candidates] for values in self._classify(embeddings)]
        points = self._project(embeddings)[candidates]
        active, random = active_learning.select_samples(
            points, count, predictions, len(training_images)
        )
        self.selected_digests.update(digests[candidates[index]] for index in active)
        self.selected_digests.difference_update(digests[candidates[index]] for index in random)
        return [candidates[index] for index in active + random]

    def unfamiliar_groups(self, images: Images) -> list[list[int]]:
        """Return the indices of the out-of-distribution images in clusters, largest first."""
        embeddings = self._extract(images)[1]
        indices = self._classify(embeddings)[1].nonzero().flatten()
        if not len(indices):
            return []
        clusters = active_learning.cluster_embeddings(self._project(embeddings)[indices])
        return [indices[cluster].tolist() for cluster in clusters]

    def save(self, folder: str | Path, force: bool = False) -> None:
        """Write a model directory, which every command takes. ``force`` replaces any file in it."""
        check_is_fitted(self)
        weights = merge_weights(self.inference_model_.network, self.classifier_)
        write_model_directory(self.record_, weights, folder, OutputManifest("export", force))

    @classmethod
    def load(
        cls, source: str | Path, device: str | None = None, **kwargs: Any
    ) -> "PhotoClassifier":
        """Return a fitted estimator, from any source that ``Predictor`` takes."""
        estimator = cls(source, device=device, **kwargs)
        checkpoint = read_checkpoint(source)
        estimator._set_extractor(estimator._build_checkpoint_extractor(checkpoint))
        classifier = contract.copy_linear_classifier(estimator.extractor.model)
        return estimator._set_fitted_attributes(checkpoint.require_record(), classifier)

    @property
    def _active_extractor(self) -> FeatureExtractor:
        # A changed parameter takes effect at the next fit.
        return self._fitted_extractor or self.extractor

    def _extract(self, images: Images) -> tuple[list[ImageRecord], Rows]:
        records = self._active_extractor.inspect_sources(list(iterate_images(images)))
        return records, self._active_extractor.extract_embeddings(records)

    def _project(self, embeddings: Rows) -> Tensor:
        part_widths = contract.get_part_widths(self._active_extractor.model)
        return active_learning.project_embeddings(embeddings, part_widths)

    def _classify(self, embeddings: Rows) -> tuple[Tensor, Tensor]:
        """Return ``(N, C)`` logits and ``(N,)`` OOD flags."""
        check_is_fitted(self)

        def classify_block(block: Tensor) -> Tensor:
            output = self.inference_model_.classify_embeddings(block)
            if output.is_ood is None:
                raise UserError("this model has no detector of unfamiliar images: fit it again")
            return torch.column_stack([output.logits, output.is_ood])

        columns = map_blocks(classify_block, embeddings)
        return columns[:, :-1], columns[:, -1].bool()
