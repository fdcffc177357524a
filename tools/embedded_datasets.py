"""The embeddings that the measuring tools share: those of each shipped config on each image.

The configs use the same two backbones, so each backbone runs once for an image, and the results are
cached in a directory. Delete it after changing a model.
"""

import argparse
import functools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor
from tqdm import tqdm

from dakb_mm.apis import load_config
from dakb_mm.datasets.custom.own_images import read_image_table
from dakb_mm.datasets.transforms import Preprocessing
from dakb_mm.features import iterate_batched
from dakb_mm.features.batching import raise_if_error
from dakb_mm.fit import fit_classifier
from dakb_mm.images import ImageRecord, decode_image
from dakb_mm.models import TimmFeatures, contract
from dakb_mm.models.backbones import siglip
from dakb_mm.ops.zero_shot import compute_zero_shot_probabilities
from dakb_mm.utils.devices import choose_device

# The first has both backbones.
CONFIG_NAMES = (
    "dakb_best_own",
    "dakb_fast_own",
    "dakb_dinov2_own",
    "probe_dinov2_own",
    "probe_siglip_own",
    "probe_joined_own",
)
AUGMENTED_IMAGE_COUNT = 100
AUGMENTATION_COUNT = 3
# The limit leaves each class enough augmented images for a training set of only those.
_MAX_AUGMENTED_CLASSES = 10


@dataclass
class EmbeddedDataset:
    """Holds a dataset's embeddings: of its training, test and augmented images, in that order.

    Attributes:
        name: The name of its directory.
        classes: The class names.
        labels: ``(N,)`` class indices.
        splits: ``(N,)``, each ``'train'``, ``'test'`` or ``'augmented'``.
        source_indices: ``(N,)``, the row that each row was augmented from, or else its own index.
        text_embeddings: ``(C, W)``, of the class names.
        embeddings: ``(N, D)``, by config name.
        part_widths: The widths of the concatenated parts of an embedding, by config name.
    """

    name: str
    classes: tuple[str, ...]
    labels: np.ndarray
    splits: np.ndarray
    source_indices: np.ndarray
    text_embeddings: Tensor
    embeddings: dict[str, Tensor]
    part_widths: dict[str, Sequence[int]]

    def get_indices(self, split: str) -> np.ndarray:
        """Return the row indices of a split."""
        return np.flatnonzero(self.splits == split)


class FittedClassifier:
    """Fits a closed-form classifier on some rows of a dataset, and predicts any of its rows.

    Args:
        dataset: The embedded dataset.
        config_name: Selects the embeddings.
        train_indices: The rows to fit on.
        labels: ``(N,)``, to replace the dataset's labels.
        use_names: False disables the zero-shot prior.
    """

    def __init__(
        self,
        dataset: EmbeddedDataset,
        config_name: str,
        train_indices: np.ndarray,
        labels: np.ndarray | None = None,
        use_names: bool = True,
    ) -> None:
        self.embeddings = dataset.embeddings[config_name]
        self.labels = dataset.labels if labels is None else labels
        part_widths = dataset.part_widths[config_name]
        self._text_embeddings = dataset.text_embeddings if use_names and part_widths else None
        self.fit = fit_classifier(
            self.embeddings[train_indices],
            self.labels[train_indices],
            len(dataset.classes),
            part_widths=part_widths,
            name_vectors=self._text_embeddings,
        )

    def compute_logits(self, embeddings: Tensor) -> Tensor:
        """Map ``(B, D)`` embeddings to ``(B, C)`` logits."""
        logits = embeddings @ self.fit.weight.mT + self.fit.bias
        if self._text_embeddings is None:
            return logits
        prior = compute_zero_shot_probabilities(embeddings, self._text_embeddings)
        return logits + self.fit.name_gain * prior

    def is_ood(self, embeddings: Tensor) -> Tensor:
        """Return the ``(B,)`` OOD flags of ``(B, D)`` embeddings."""
        return self.fit.ood_detector.is_ood(embeddings, self.compute_logits(embeddings))

    def is_correct(self, indices: np.ndarray) -> np.ndarray:
        """Return whether the prediction for each of these rows equals its label."""
        predictions = self.compute_logits(self.embeddings[indices]).argmax(1)
        return predictions.numpy() == self.labels[indices]


def load_datasets_from_arguments(description: str | None) -> list[EmbeddedDataset]:
    """Load the datasets on the command line, first embedding any that is not cached."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("roots", nargs="+", type=Path, help="data with a train and a test split")
    parser.add_argument("--cache", type=Path, default=Path("work_dirs/embedded_datasets"))
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    datasets = []
    for root in args.roots:
        path = args.cache / f"{root.name}_embeddings.pt"
        if not path.exists():
            torch.save(vars(_embed_dataset(root)), path)
        datasets.append(EmbeddedDataset(**torch.load(path, weights_only=False, mmap=True)))
    return datasets


def _embed_dataset(root: Path) -> EmbeddedDataset:
    splits = read_image_table(root).splits
    images = splits["train"] + splits["test"]
    classes = tuple(sorted({str(image.label) for image in images}))
    augmented_indices = _sample_indices_to_augment(splits["train"], classes)
    augmented_sources = augmented_indices * AUGMENTATION_COUNT
    source_indices = [*range(len(images)), *augmented_sources]
    pipeline = load_config(CONFIG_NAMES[0]).test_dataloader.dataset.pipeline
    preprocessing = Preprocessing(pipeline, "draft-srgb")

    def load_pixels(row: int) -> Tensor:
        source = images[source_indices[row]].source
        if row >= len(images):
            variant = (row - len(images)) // len(augmented_indices)
            original = Image.fromarray(decode_image(source))
            source = _augment_image(original, variant, random.Random(row))
        return preprocessing.pixels(source)

    models = _build_models()
    row_count = len(source_indices)
    results = iterate_batched(models[0], _extract_all_embeddings, range(row_count), load_pixels)
    progress = tqdm(results, root.name, row_count, mininterval=10)
    columns = zip(*map(raise_if_error, progress), strict=True)
    return EmbeddedDataset(
        name=root.name,
        classes=classes,
        labels=np.array([classes.index(str(images[index].label)) for index in source_indices]),
        splits=np.array([image.split for image in images] + ["augmented"] * len(augmented_sources)),
        source_indices=np.array(source_indices),
        text_embeddings=siglip.encode_class_names(classes),
        embeddings=dict(zip(CONFIG_NAMES, map(torch.stack, columns), strict=True)),
        part_widths=dict(zip(CONFIG_NAMES, map(contract.get_part_widths, models), strict=True)),
    )


def _sample_indices_to_augment(images: list[ImageRecord], classes: Sequence[str]) -> list[int]:
    rng = random.Random(0)
    sampled_classes = rng.sample(classes, min(_MAX_AUGMENTED_CLASSES, len(classes)))
    indices = []
    for name in sampled_classes:
        members = [index for index, image in enumerate(images) if image.label == name]
        indices += rng.sample(members, AUGMENTED_IMAGE_COUNT // len(sampled_classes))
    return indices


def _augment_image(image: Image.Image, variant: int, rng: random.Random) -> Image.Image:
    """Simulate a burst's next frame (variant 0), a brightened crop (1) or a rotated flip (2)."""
    if variant == 2:
        return ImageOps.mirror(image).rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR)
    max_margin = 0.05 if variant == 0 else 0.15
    max_brightness_change = 0.1 if variant == 0 else 0.3
    left, top, right, bottom = (rng.uniform(0, max_margin) * side for side in image.size * 2)
    crop = image.crop((left, top, image.width - right, image.height - bottom))
    brightness = rng.uniform(1 - max_brightness_change, 1 + max_brightness_change)
    return ImageEnhance.Brightness(crop).enhance(brightness)


@functools.cache
def _build_models() -> list[contract.Classifier]:
    configs = [load_config(name, options={"model.head.num_classes": 2}) for name in CONFIG_NAMES]
    device = choose_device()
    models = [contract.build_model(config.model).eval().to(device) for config in configs]
    contract.choose_precision(models[0], device)
    return models


def _extract_all_embeddings(images: Tensor) -> tuple[Tensor, ...]:
    """Run the first model's two backbones once, and pool their maps with each model's head."""
    models = _build_models()
    maps = contract.extract_backbone_maps(models[0], images)
    first_name, second_name = (backbone.model_name for backbone in models[0].backbone.values())
    maps_by_backbone = {first_name: maps[: len(maps) // 2], second_name: maps[len(maps) // 2 :]}
    embeddings = []
    for model in models:
        model_maps: contract.FeatureMaps = ()
        for backbone in contract.find_modules(model, TimmFeatures):
            model_maps += maps_by_backbone[backbone.model_name]
        embeddings.append(model.head.pre_logits(contract.apply_neck(model, model_maps)))
    return tuple(embeddings)
