"""Selects the samples that ``dakb label`` shows next, by active learning."""

import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
from sklearn.base import clone

from ...apis.closed_form import get_cross_validation, get_ood_detector
from ...apis.estimator import PhotoClassifier
from ...fit.selective_prediction import fit_acceptance_rule
from ...images import ImageRecord
from ...models.contract import supports_zero_shot
from ...utils.errors import UserError
from .session import LabelSession

_QUERY_BATCH_SIZE = 24
# A request waits for the feature extraction of at most one chunk.
_EXTRACTION_CHUNK_SIZE = 8
_MAX_QUEUE_LENGTH = 96
_MAX_CLUSTER_SIZE = 12
_NEIGHBOUR_COUNT = 6
_TOP_K = 3

# Class names with their probabilities, most probable first.
_TopClasses = list[tuple[str, float]]
# The JSON object of one sample on the page.
_Card = dict[str, Any]


class QueryStrategy:
    """Extracts features in the background, and refits the estimator for each query.

    The estimator is not thread-safe, so every call to it runs on one worker thread.

    Args:
        session: The samples and their labels.
        estimator: An unfitted estimator.
        precision: The target precision of selective prediction.

    Attributes:
        pending_keys: The samples whose features are not yet extracted, as an ordered set.
        read_errors: The error message of each sample that cannot be read.
    """

    def __init__(self, session: LabelSession, estimator: PhotoClassifier, precision: float) -> None:
        self._session = session
        self._target_precision = precision
        self._extractor = estimator.extractor
        self._unfitted_estimator = estimator
        self._estimator = estimator
        self._training_keys: list[str] = []
        labelled = session.get_labelled_samples()
        unlabelled_keys = (key for key in session.samples if key not in labelled)
        first_batch = islice(unlabelled_keys, _QUERY_BATCH_SIZE)
        self.pending_keys = dict.fromkeys([*first_batch, *labelled, *session.samples])
        self.read_errors: dict[str, str] = {}
        self._worker = ThreadPoolExecutor(1)
        self._extraction = self._worker.submit(self._extract_next_chunk)

    def close(self) -> None:
        """Stop the worker thread, cancelling the pending feature extraction."""
        self._worker.shutdown(cancel_futures=True)

    def get_progress(self) -> dict[str, Any]:
        """Return the ``processed`` and ``total`` sample counts, and the extraction's ``error``."""
        extraction = self._extraction
        error = extraction.exception() if extraction.done() else None
        total = len(self._session.samples)
        processed = total - len(self.pending_keys)
        return {"processed": processed, "total": total, "error": str(error or "")}

    def run_query(self, shown: Collection[str], skipped: Collection[str]) -> dict[str, Any]:
        """Refit the estimator on the current labels, and select the samples to show.

        Args:
            shown: The keys on the page, which get new predictions.
            skipped: The keys to exclude from every queue.

        Returns:
            A JSON object. ``queues`` has groups of cards for each queue, ``counts`` each queue's
            full length, and ``predictions`` the top classes by key. The rest are metrics and notes.
        """
        return self._worker.submit(self._run_query, shown, set(skipped)).result()

    def find_neighbours(self, key: str) -> list[_Card]:
        """Return the labelled samples that are nearest to the sample ``key``, nearest first."""
        return self._worker.submit(self._find_neighbours, key).result()

    def _extract_next_chunk(self) -> None:
        self._extract_features(list(islice(self.pending_keys, _EXTRACTION_CHUNK_SIZE)))
        if self.pending_keys:
            self._extraction = self._worker.submit(self._extract_next_chunk)

    def _extract_features(self, keys: list[str]) -> None:
        samples = self._load_samples(keys)
        if samples:
            self._extractor.extract_embeddings(list(samples.values()))
        for key in keys:
            self.pending_keys.pop(key, None)

    def _load_samples(self, keys: list[str]) -> dict[str, ImageRecord]:
        """Return the readable samples, and record an error for each damaged or missing file."""
        if not keys:
            return {}
        paths = self._get_paths(keys)
        try:
            samples = dict(zip(keys, self._extractor.inspect_sources(paths), strict=True))
        except UserError:
            samples = {}
            if len(keys) == 1:
                self.read_errors[keys[0]] = f"{paths[0]}: {ImageRecord(paths[0]).problem}"
            else:
                for key in keys:
                    samples |= self._load_samples([key])
        self._session.loaded_samples.update(samples)
        return samples

    def _get_paths(self, keys: list[str]) -> list[str]:
        return [self._session.samples[key].path for key in keys]

    def _run_query(self, shown: Collection[str], skipped: set[str]) -> dict[str, Any]:
        labelled = self._session.get_labelled_samples()
        class_names = list(self._session.count_classes())
        self._extract_features([key for key in shown if key in self.pending_keys])
        readable_keys = [key for key in self._session.loaded_samples if key not in self.read_errors]
        samples = self._load_samples(readable_keys)
        self._fit_estimator({key: labelled[key] for key in samples if key in labelled}, samples)

        pool = [key for key in samples if key not in labelled and key not in skipped]
        probabilities = None
        ood_clusters = []
        if pool and self._training_keys:
            probabilities = self._estimator.predict_proba(self._get_paths(pool))
            ood_clusters = self._estimator.unfamiliar_groups(self._get_paths(pool))
        ood_indices = [index for cluster in ood_clusters for index in cluster]
        ood_groups = [
            [pool[index] for index in cluster[:_MAX_CLUSTER_SIZE]]
            for cluster in ood_clusters[: _MAX_QUEUE_LENGTH // _MAX_CLUSTER_SIZE]
        ]
        excluded = {*labelled, *skipped, *self.read_errors}
        pending = [key for key in self.pending_keys if key not in excluded]
        batch = self._select_batch(pool, pending)
        label_errors = self._find_label_errors(skipped)

        visible = {*shown, *batch, *(key for group in ood_groups for key in group)}
        predictions = self._predict_top_k([key for key in samples if key in visible], class_names)
        cards = [self._build_card(key, predictions.get(key), batch[key]) for key in batch]
        cards.sort(key=lambda card: [name for name, _ in card["predictions"][:1]])
        ood_cards = [
            [self._build_card(key, predictions.get(key)) for key in group] for group in ood_groups
        ]
        return {
            "queues": {
                "unlabelled": [cards],
                "label_errors": [label_errors[:_MAX_QUEUE_LENGTH]],
                "ood": ood_cards,
            },
            "counts": {
                "unlabelled": len(pool) + len(pending),
                "label_errors": len(label_errors),
                "ood": len(ood_indices),
            },
            "predictions": predictions,
            "read_errors": list(self.read_errors.values()),
            "precision": self._target_precision,
            **self._compute_metrics(probabilities, ood_indices),
        }

    def _fit_estimator(
        self, labelled: dict[str, ImageRecord], loaded: dict[str, ImageRecord]
    ) -> None:
        # Start from an unfitted estimator, since an undo may leave too few labels for a fit.
        self._estimator = clone(self._unfitted_estimator)
        self._training_keys = []
        if len({sample.label for sample in labelled.values()}) < 2:
            return
        keys = sorted(labelled, key=lambda key: (labelled[key].label, labelled[key].path))
        training_samples = [
            loaded[key].copy_with_label(
                label=str(labelled[key].label),
                group=labelled[key].group,
                is_confirmed=labelled[key].is_confirmed,
                is_randomly_sampled=labelled[key].is_randomly_sampled,
            )
            for key in keys
        ]
        self._estimator.fit_records(training_samples)
        self._training_keys = keys

    def _select_batch(self, pool: list[str], pending: list[str]) -> dict[str, bool]:
        """Return the keys to label next, and for each whether it was randomly sampled."""
        if len(pool) <= _QUERY_BATCH_SIZE:  # No selection is needed, and the order is random.
            return dict.fromkeys([*pool, *pending][:_QUERY_BATCH_SIZE], True)
        indices = self._estimator.suggest(self._get_paths(pool), _QUERY_BATCH_SIZE)
        keys = [pool[index] for index in indices]
        samples = self._session.loaded_samples
        selected = self._estimator.selected_digests
        return {key: samples[key].identity.digest not in selected for key in keys}

    def _find_label_errors(self, skipped: set[str]) -> list[_Card]:
        if not self._training_keys:
            return []
        cards = []
        for candidate in self._estimator.label_suspects_:
            key = self._training_keys[candidate.position]
            if key not in skipped:
                prediction = (candidate.suggested, candidate.suggested_probability)
                cards.append(self._build_card(key, [prediction]))
        return cards

    def _predict_top_k(self, keys: list[str], class_names: list[str]) -> dict[str, _TopClasses]:
        """Predict with the fit, but prefer a zero-shot prediction of a class that it lacks."""
        if not keys:
            return {}
        paths = self._get_paths(keys)
        predictions = {}
        fitted_classes = self._estimator.classes_.tolist() if self._training_keys else []
        if fitted_classes:
            predictions = _rank_classes(keys, self._estimator.predict_proba(paths), fitted_classes)
        has_unfitted_classes = len(class_names) > max(len(fitted_classes), 1)
        if has_unfitted_classes and supports_zero_shot(self._extractor.model):
            zero_shot = _rank_classes(keys, self._estimator.guess(paths, class_names), class_names)
            for key, top_classes in zero_shot.items():
                if top_classes[0][0] not in fitted_classes:
                    predictions[key] = top_classes
        return predictions

    def _compute_metrics(
        self, probabilities: np.ndarray | None, ood_indices: list[int]
    ) -> dict[str, Any]:
        """Return the expected accuracy, and how much of the pool selective prediction accepts."""
        if not self._training_keys:
            return {"accuracy": None, "accepted_count": None, "notes": []}
        cross_validation = get_cross_validation(self._estimator.record_.evaluation)
        rule = fit_acceptance_rule(cross_validation, self._target_precision)
        accepted_count = 0
        if probabilities is not None:
            in_distribution = np.delete(probabilities, ood_indices, axis=0).clip(min=1e-300)
            second, first = np.log(np.sort(in_distribution)[:, -2:]).T
            accepted_count = int((first - second >= rule.margin).sum())
        return {
            "accuracy": self._estimator.expected_accuracy_,
            "accepted_count": accepted_count,
            "notes": [rule.describe(), *self._estimator.notes_],
        }

    def _find_neighbours(self, key: str) -> list[_Card]:
        embedding_index = None
        if self._training_keys:
            embedding_index = get_ood_detector(self._estimator.record_.evaluation)
        if embedding_index is None:
            return []
        samples = self._load_samples([key])
        if not samples:
            return []
        embedding = self._extractor.extract_embeddings([samples[key]])[np.arange(1)]
        indices = embedding_index.find_nearest(embedding, _NEIGHBOUR_COUNT + 1)[0][0].tolist()
        neighbours = [self._training_keys[index] for index in indices]
        return [self._build_card(other) for other in neighbours if other != key][:_NEIGHBOUR_COUNT]

    def _build_card(
        self, key: str, predictions: _TopClasses | None = None, is_random: bool = False
    ) -> _Card:
        sample = self._session.get_sample(key)
        return {
            "key": key,
            "name": os.path.relpath(sample.path, self._session.store.directory),
            "label": sample.label,
            "predictions": predictions or [],
            "is_random": is_random,
        }


def _rank_classes(
    keys: list[str], probabilities: np.ndarray, class_names: list[str]
) -> dict[str, _TopClasses]:
    return {
        key: [(class_names[index], float(row[index])) for index in np.argsort(-row)[:_TOP_K]]
        for key, row in zip(keys, probabilities, strict=True)
    }
