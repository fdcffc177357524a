"""Check the closed-form fit's cross-validated estimates against the test splits of datasets."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from embedded_datasets import (
    AUGMENTATION_COUNT,
    EmbeddedDataset,
    FittedClassifier,
    load_datasets_from_arguments,
)
from numpy.typing import ArrayLike
from scipy.stats import binomtest, mannwhitneyu

from dakb_mm.apis.closed_form import score_cross_validation
from dakb_mm.apps.compare.tables import format_markdown_table
from dakb_mm.evaluation.functional.calibration import compute_calibration_error
from dakb_mm.evaluation.functional.intervals import (
    compute_mean_class_accuracy,
    compute_wilson_interval,
)
from dakb_mm.evaluation.functional.score import MEAN_PER_CLASS
from dakb_mm.fit.selective_prediction import fit_acceptance_rule

DEFAULT_CONFIG = "dakb_best_own"
FAST_CONFIG = "dakb_fast_own"
CONFIG_NAMES = (DEFAULT_CONFIG, FAST_CONFIG)
# The types of small training set. The index of each is part of its seed.
SCENARIOS = ("balanced", "3 a class", "imbalanced", "bursts", "altered copies", "random labels")
SUBSETS_PER_SCENARIO = 6
TRIAL_COUNT = 5


class IntervalOutcome(NamedTuple):
    """Compares one cross-validated estimate with the test accuracy, in percentage points."""

    overlaps_test_interval: bool
    error: float
    width: float


def format_mean_percentage(fractions: ArrayLike) -> str:
    """Format the mean of fractions or booleans in per cent, or return '' if there are none."""
    values = np.asarray(fractions, float)
    return f"{100 * values.mean():.1f}" if len(values) else ""


def measure_full_fit(dataset: EmbeddedDataset, datasets: list[EmbeddedDataset]) -> dict[str, str]:
    """Measure a fit on the whole training split. The other ``datasets`` supply OOD images."""
    train_indices = dataset.get_indices("train")
    test_indices = dataset.get_indices("test")
    fast_model = FittedClassifier(dataset, FAST_CONFIG, train_indices)
    model = FittedClassifier(dataset, DEFAULT_CONFIG, train_indices)
    metrics = {}
    for classifier, suffix in ((fast_model, ", fast preset"), (model, "")):
        estimate = classifier.fit.cross_validation.estimate_accuracy()
        assert estimate
        metrics[f"Accuracy to expect{suffix}"] = "{:.1f} ({:.0f} to {:.0f})".format(*estimate)
        is_correct = classifier.is_correct(test_indices)
        metrics[f"Accuracy on the test split{suffix}"] = format_mean_percentage(is_correct)

    test_embeddings = model.embeddings[test_indices]
    test_labels = torch.from_numpy(model.labels[test_indices])
    calibration_error = compute_calibration_error(
        model.compute_logits(test_embeddings), test_labels
    )
    other_flags = []
    for other in datasets:
        if other is not dataset:
            embeddings = other.embeddings[DEFAULT_CONFIG][other.get_indices("test")[::10]]
            other_flags += model.is_ood(embeddings).tolist()
    return metrics | {
        "Calibration error on the test split": f"{calibration_error:.1f}",
        "Of 5% of labels corrupted, in the list's first tenth": measure_label_error_recall(dataset),
        "Test images flagged as OOD": format_mean_percentage(model.is_ood(test_embeddings).numpy()),
        "Other sets' images flagged as OOD": format_mean_percentage(other_flags),
        "AUROC for an unseen class of the same set": measure_unseen_class_auroc(dataset),
    }


def measure_label_error_recall(dataset: EmbeddedDataset) -> str:
    """Corrupt 5% of the labels, and measure their recall among the top N / 10 candidates."""
    train_indices = dataset.get_indices("train")
    class_count = len(dataset.classes)
    is_found = []
    for seed in range(TRIAL_COUNT):
        rng = np.random.default_rng(seed)
        corrupted = rng.choice(train_indices, round(len(train_indices) / 20), replace=False)
        offsets = rng.integers(1, class_count, len(corrupted))
        labels = dataset.labels.copy()
        labels[corrupted] = (labels[corrupted] + offsets) % class_count
        model = FittedClassifier(dataset, DEFAULT_CONFIG, train_indices, labels)
        candidates = model.fit.cross_validation.find_label_errors()[: len(train_indices) // 10]
        is_found += list(np.isin(corrupted, train_indices[candidates.numpy()]))
    return format_mean_percentage(is_found)


def measure_unseen_class_auroc(dataset: EmbeddedDataset) -> str:
    """Hold out each fifth of the classes in turn, and measure the OOD score's AUROC on them."""
    train_indices = dataset.get_indices("train")
    test_indices = dataset.get_indices("test")
    aurocs = []
    for fold in range(TRIAL_COUNT):
        is_held_out = dataset.labels % TRIAL_COUNT == fold
        seen_indices = train_indices[~is_held_out[train_indices]]
        model = FittedClassifier(dataset, DEFAULT_CONFIG, seen_indices)
        embeddings = model.embeddings[test_indices]
        scores = model.fit.ood_detector.compute_scores(embeddings, model.compute_logits(embeddings))
        is_unseen = is_held_out[test_indices]
        u_statistic = mannwhitneyu(scores[is_unseen], scores[~is_unseen]).statistic
        aurocs.append(u_statistic / (is_unseen.sum() * (~is_unseen).sum()))
    return format_mean_percentage(aurocs)


def sample_subset(dataset: EmbeddedDataset, scenario: str, rng: np.random.Generator) -> np.ndarray:
    """Sample the row indices of a small training set, from a random subset of the classes."""
    variants = dataset.get_indices("augmented").reshape(AUGMENTATION_COUNT, -1)
    is_correlated = scenario in ("bursts", "altered copies")
    pool = dataset.source_indices[variants[0]] if is_correlated else dataset.get_indices("train")
    classes = np.unique(dataset.labels[pool])
    class_size = rng.choice((3, 5, 10) if is_correlated else (6, 10, 30))
    if scenario == "3 a class":
        class_size = 3
    indices = []
    for label in rng.permutation(classes)[: rng.integers(4, len(classes) + 1)]:
        if scenario == "imbalanced":
            class_size = rng.choice((3, 5, 12, 30))
        members = rng.permutation(np.flatnonzero(dataset.labels[pool] == label))[:class_size]
        indices += list(pool[members])
        if is_correlated:
            added_variants = variants[:2] if scenario == "bursts" else variants[1:]
            indices += list(added_variants[:, members].ravel())
    return np.sort(indices)


def iterate_subset_fits(
    datasets: list[EmbeddedDataset], scenario: str
) -> Iterator[tuple[FittedClassifier, np.ndarray]]:
    """Yield the fit of each seeded subset, with the indices of its classes' test images."""
    for dataset_index, dataset in enumerate(datasets):
        test_indices = dataset.get_indices("test")
        for seed in range(SUBSETS_PER_SCENARIO):
            rng = np.random.default_rng([SCENARIOS.index(scenario), dataset_index, seed])
            train_indices = sample_subset(dataset, scenario, rng)
            labels = dataset.labels.copy()
            if scenario == "random labels":
                labels[train_indices] = rng.permutation(labels[train_indices])
            model = FittedClassifier(dataset, CONFIG_NAMES[seed % 2], train_indices, labels)
            yield model, test_indices[np.isin(labels[test_indices], labels[train_indices])]


def compare_with_test_accuracy(
    model: FittedClassifier, test_indices: np.ndarray
) -> IntervalOutcome:
    """Compare the cross-validated primary metric with the same metric on the test images."""
    score = score_cross_validation(model.fit.cross_validation)
    assert score
    estimate = score.estimate()
    is_correct = model.is_correct(test_indices)
    if score.primary_metric == MEAN_PER_CLASS:
        actual = compute_mean_class_accuracy(model.labels[test_indices], is_correct)
    else:
        actual = compute_wilson_interval(float(is_correct.mean()), len(is_correct))
    return IntervalOutcome(
        overlaps_test_interval=estimate.low <= actual.high and actual.low <= estimate.high,
        error=estimate.value - actual.value,
        width=estimate.high - estimate.low,
    )


def measure_intervals(datasets: list[EmbeddedDataset]) -> list[dict[str, str]]:
    """Return a table of the intervals' coverage, with a row for each scenario and one for all."""
    rows = []
    all_outcomes = []
    for scenario in SCENARIOS:
        fits = iterate_subset_fits(datasets, scenario)
        outcomes = [compare_with_test_accuracy(model, indices) for model, indices in fits]
        rows.append(summarize_outcomes(f"{len(outcomes)}, {scenario}", outcomes))
        all_outcomes += outcomes
    return [*rows, summarize_outcomes(f"all {len(all_outcomes)}", all_outcomes)]


def summarize_outcomes(title: str, outcomes: list[IntervalOutcome]) -> dict[str, str]:
    """Return one row of the table of intervals."""
    overlaps, errors, widths = np.array(outcomes).T
    return {
        "Subsets": title,
        "The intervals overlap": format_mean_percentage(overlaps),
        "Over 10 points too high": format_mean_percentage(errors > 10),
        "Mean error": f"{errors.mean():+.1f}",
        "Median width": f"{np.median(widths):.0f}",
    }


def measure_minority_class(dataset: EmbeddedDataset) -> dict[str, str]:
    """Measure a binary fit on 5 images of one class, against 200 of all the other classes."""
    original_indices = np.flatnonzero(dataset.splits != "augmented")
    minority_recalls = []
    majority_recalls = []
    is_candidate = []
    for seed in range(TRIAL_COUNT):
        rng = np.random.default_rng(seed)
        labels = (dataset.labels == rng.integers(len(dataset.classes))).astype(int)
        majority = rng.permutation(original_indices[labels[original_indices] == 0])
        minority = rng.permutation(original_indices[labels[original_indices] == 1])
        train_indices = np.sort(np.r_[majority[:200], minority[:5]])
        model = FittedClassifier(dataset, DEFAULT_CONFIG, train_indices, labels, use_names=False)
        minority_recalls.append(model.is_correct(minority[5:]).mean())
        majority_recalls.append(model.is_correct(majority[200:]).mean())
        candidates = model.fit.cross_validation.find_label_errors().numpy()
        is_candidate += list(np.isin(minority[:5], train_indices[candidates]))
    return {
        "Recall of a class of 5 images": format_mean_percentage(minority_recalls),
        "Recall of the class of 200 beside it": format_mean_percentage(majority_recalls),
        "Of the 5, listed as label-error candidates": format_mean_percentage(is_candidate),
    }


def measure_selective_prediction(dataset: EmbeddedDataset) -> dict[str, str]:
    """Measure coverage and precision, over fits on random 80% subsets of the training split."""
    train_indices = dataset.get_indices("train")
    test_indices = dataset.get_indices("test")
    # By target precision: for each fit, whether each accepted prediction is correct.
    accepted = defaultdict(list)
    for seed in range(2 * TRIAL_COUNT):
        shuffled = np.random.default_rng(seed).permutation(train_indices)
        subset = np.sort(shuffled[: 4 * len(train_indices) // 5])
        model = FittedClassifier(dataset, CONFIG_NAMES[seed % 2], subset)
        embeddings = model.embeddings[test_indices]
        top_two = model.compute_logits(embeddings).topk(2).values
        margins = top_two[:, 0] - top_two[:, 1]
        is_ood = model.is_ood(embeddings)
        is_correct = model.is_correct(test_indices)
        for precision in (0.95, 0.98):
            rule = fit_acceptance_rule(model.fit.cross_validation, precision)
            is_accepted = ~is_ood & (margins >= rule.margin)
            accepted[precision].append(is_correct[is_accepted.numpy()])

    metrics = {}
    for precision, trials in accepted.items():
        pooled = np.concatenate(trials)
        coverage = len(pooled) / len(trials) / len(test_indices)
        pass_count = sum(is_consistent_with_precision(trial, precision) for trial in trials)
        target = f"{precision:.0%}"
        metrics[f"Accepted at {target}"] = f"{100 * coverage:.1f}"
        metrics[f"Of those at {target}, correct"] = format_mean_percentage(pooled)
        metrics[f"Fits that meet {target}, within test error"] = f"{pass_count} of {len(trials)}"
    return metrics


def is_consistent_with_precision(is_correct: np.ndarray, precision: float) -> bool:
    """Return whether the accuracy's 95% interval reaches ``precision``, or the sample is empty."""
    if not len(is_correct):
        return True
    return binomtest(int(is_correct.sum()), len(is_correct)).proportion_ci().high >= precision


def main() -> None:
    datasets = load_datasets_from_arguments(__doc__)
    rows: dict[str, dict[str, str]] = {}
    for dataset in datasets:
        metrics = measure_full_fit(dataset, datasets)
        metrics |= measure_minority_class(dataset)
        metrics |= measure_selective_prediction(dataset)
        for title, value in metrics.items():
            rows.setdefault(title, {"In per cent": title})[dataset.name] = value
    print(*format_markdown_table(list(rows.values())), "", sep="\n")
    print(*format_markdown_table(measure_intervals(datasets)), sep="\n")


if __name__ == "__main__":
    main()
