"""Score the default and the fast preset against three linear probes, on each dataset's split."""

from statistics import fmean

import numpy as np
from embedded_datasets import EmbeddedDataset, FittedClassifier, load_datasets_from_arguments

from dakb_mm.apps.compare.tables import format_gain, format_markdown_table
from dakb_mm.evaluation.functional.intervals import compute_mean_estimate, compute_paired_difference
from dakb_mm.ops.zero_shot import compute_zero_shot_probabilities

BASELINE = "Probe on both"
# Each model's config, and how it uses the class names.
MODELS = {
    "Probe on DINOv2": ("probe_dinov2_own", "none"),
    "Probe on SigLIP": ("probe_siglip_own", "none"),
    BASELINE: ("probe_joined_own", "none"),
    "SigLIP, names alone": ("dakb_fast_own", "zero-shot"),
    "DAKB on DINOv2": ("dakb_dinov2_own", "none"),
    "Fast preset": ("dakb_fast_own", "prior"),
    "Default, no names": ("dakb_best_own", "none"),
    "Default, shuffled names": ("dakb_best_own", "shuffled"),
    "Default": ("dakb_best_own", "prior"),
}
SHOT_COUNT = 3
SEED_COUNT = 5


def evaluate_model(dataset: EmbeddedDataset, title: str, train_indices: np.ndarray) -> np.ndarray:
    """Fit ``MODELS[title]``, and return whether it predicts each test image correctly."""
    config_name, name_mode = MODELS[title]
    test_indices = dataset.get_indices("test")
    labels = dataset.labels
    if name_mode == "zero-shot":
        embeddings = dataset.embeddings[config_name][test_indices]
        probabilities = compute_zero_shot_probabilities(embeddings, dataset.text_embeddings)
        return probabilities.argmax(1).numpy() == labels[test_indices]
    if name_mode == "shuffled":  # Permuting the labels pairs each class with a random name.
        labels = np.random.default_rng(train_indices).permutation(len(dataset.classes))[labels]
    use_names = name_mode != "none"
    model = FittedClassifier(dataset, config_name, train_indices, labels, use_names)
    return model.is_correct(test_indices)


def sample_few_shot_indices(dataset: EmbeddedDataset, seed: int) -> np.ndarray:
    """Sample ``SHOT_COUNT`` training rows of each class."""
    shuffled = np.random.default_rng(seed).permutation(dataset.get_indices("train"))
    indices = []
    for label in range(len(dataset.classes)):
        indices += list(shuffled[dataset.labels[shuffled] == label][:SHOT_COUNT])
    return np.sort(indices)


def build_table(datasets: list[EmbeddedDataset], subsets: list[list[np.ndarray]]) -> list[str]:
    """Score every model, and return the lines of a Markdown table.

    Args:
        datasets: The table's columns.
        subsets: For each dataset, the row indices of each training set. A test image counts once
            in the intervals, with its mean accuracy over these sets.
    """
    accuracies: dict[str, list] = {title: [] for title in MODELS}
    for title in MODELS:
        for dataset, training_sets in zip(datasets, subsets, strict=True):
            trials = [evaluate_model(dataset, title, indices) for indices in training_sets]
            accuracies[title].append(np.mean(trials, 0))

    rows = []
    for title, by_dataset in accuracies.items():
        row = {"Model": title}
        top1_values = [100 * float(by_image.mean()) for by_image in by_dataset]
        for dataset, top1 in zip(datasets, top1_values, strict=True):
            row[dataset.name] = f"{top1:.1f}"
        row["Mean"] = f"{fmean(top1_values):.1f}"
        gains = list(map(compute_paired_difference, by_dataset, accuracies[BASELINE]))
        row["Gain"] = "" if title == BASELINE else format_gain(compute_mean_estimate(gains))
        rows.append(row)
    return format_markdown_table(rows)


def main() -> None:
    datasets = load_datasets_from_arguments(__doc__)
    subsets = [[dataset.get_indices("train")] for dataset in datasets]
    print("All training images:\n", *build_table(datasets, subsets), sep="\n")
    subsets = [
        [sample_few_shot_indices(dataset, seed) for seed in range(SEED_COUNT)]
        for dataset in datasets
    ]
    print(f"\n{SHOT_COUNT} images a class, with {SEED_COUNT} seeds:\n")
    print(*build_table(datasets, subsets), sep="\n")


if __name__ == "__main__":
    main()
