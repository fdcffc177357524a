"""Compare active learning with random sampling, on class-imbalanced pools with no class names."""

import numpy as np
from embedded_datasets import EmbeddedDataset, FittedClassifier, load_datasets_from_arguments

from dakb_mm.apps.compare.tables import format_markdown_table
from dakb_mm.fit.active_learning import project_embeddings, select_samples

CONFIG_NAME = "dakb_best_own"
# The reported label counts, as multiples of the class count.
BUDGETS = (2, 3, 4, 6, 8)
SEED_COUNT = 4


def sample_imbalanced_pool(dataset: EmbeddedDataset, rng: np.random.Generator) -> np.ndarray:
    """Subsample the training rows, keeping from 25% to 100% of each class and at least 6 rows."""
    train_indices = dataset.get_indices("train")
    fractions = rng.permutation(np.geomspace(0.25, 1, len(dataset.classes)))
    pool = []
    for label, fraction in enumerate(fractions):
        members = rng.permutation(train_indices[dataset.labels[train_indices] == label])
        pool += list(members[: max(round(fraction * len(members)), 6)])
    return rng.permutation(pool)


def measure_learning_curves(dataset: EmbeddedDataset, seed: int) -> tuple[list[float], list[float]]:
    """Simulate labelling a pool. Each batch after the first has as many images as classes.

    Returns:
        The test top-1 at each of ``BUDGETS`` with random sampling, and that with active learning.
    """
    pool = sample_imbalanced_pool(dataset, np.random.default_rng(seed))
    test_indices = dataset.get_indices("test")
    embeddings = dataset.embeddings[CONFIG_NAME][pool]
    points = project_embeddings(embeddings, dataset.part_widths[CONFIG_NAME])
    labelled: list[int] = []
    model: FittedClassifier | None = None
    random_curve = []
    active_curve = []
    for budget in range(BUDGETS[0], BUDGETS[-1] + 1):
        label_count = budget * len(dataset.classes)
        unlabelled = np.setdiff1d(np.arange(len(pool)), labelled)
        if len(unlabelled):
            predictions = None
            if model is not None:
                logits = model.compute_logits(embeddings)
                predictions = (logits[unlabelled], model.is_ood(embeddings)[unlabelled])
            active_indices, random_indices = select_samples(
                points[unlabelled], label_count - len(labelled), predictions, seed=budget
            )
            labelled += list(unlabelled[active_indices + random_indices])
        model = FittedClassifier(dataset, CONFIG_NAME, pool[labelled], use_names=False)
        if budget in BUDGETS:
            baseline = FittedClassifier(dataset, CONFIG_NAME, pool[:label_count], use_names=False)
            random_curve.append(100 * float(baseline.is_correct(test_indices).mean()))
            active_curve.append(100 * float(model.is_correct(test_indices).mean()))
    return random_curve, active_curve


def main() -> None:
    results = {}
    for dataset in load_datasets_from_arguments(__doc__):
        trials = [measure_learning_curves(dataset, seed) for seed in range(SEED_COUNT)]
        results[dataset.name] = np.mean(trials, 0)
    results["Mean"] = np.mean(list(results.values()), 0)
    rows = []
    for name, curves in results.items():
        for strategy, curve in zip(("random", "suggested"), curves, strict=True):
            row = {"Labels a class": f"{name}, {strategy}"}
            for budget, top1 in zip(BUDGETS, curve, strict=True):
                row[str(budget)] = f"{top1:.1f}"
            rows.append(row)
    print(*format_markdown_table(rows), sep="\n")


if __name__ == "__main__":
    main()
