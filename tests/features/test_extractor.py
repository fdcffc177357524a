"""What the feature extractor caches, alone and in stage 1 of training."""

import shutil
import types

import pytest
import torch
from helpers import build_tiny_config, read_weights, write_image, write_images
from mmpretrain.registry import DATASETS, MODELS

from dakb_mm.apis import train
from dakb_mm.checkpoints import ModelMetadata
from dakb_mm.features import FeatureExtractor, Views, compute_batched
from dakb_mm.models import TimmFeatures, contract
from dakb_mm.models.config import resolve_defaults
from dakb_mm.utils.errors import UserError

STAGE_1_ONLY = {"train_cfg.stage1_epochs": 3, "train_cfg.max_epochs": 3}


def build_extractor_and_views(root, cache_directory, modify=lambda cfg: None):
    cfg = build_tiny_config(root, root, {"model.head.num_classes": 3})
    cfg.root = root
    modify(cfg)
    torch.manual_seed(cfg.randomness.seed)
    metadata = ModelMetadata(resolve_defaults(cfg.model))
    extractor = FeatureExtractor(MODELS.build(cfg.model), metadata, cache_directory)
    return extractor, Views.from_dataset(DATASETS.build(cfg.train_dataloader.dataset))


def test_cached_views_are_image_and_its_horizontal_flip(image_root, tmp_path):
    extractor, views = build_extractor_and_views(image_root, tmp_path)
    extractor.fill_cache("embeddings", views, range(len(views)), "")
    model = extractor.model
    image = views.load_pixels(10)
    expected = compute_batched(
        model, lambda batch: contract.extract_pass_embeddings(model, batch), [image, image.flip(-1)]
    )
    torch.testing.assert_close(extractor.read_batch("embeddings", views, [10, 11])[0], expected)


# Each modification, with the number of the 12 cached rows that it invalidates.
MODIFICATIONS = {
    "setting": (lambda cfg: cfg.model.head.update(gamma=-0.1), 12),
    "weights": (lambda cfg: cfg.randomness.update(seed=1), 12),
    "pipeline": (lambda cfg: cfg.train_dataloader.dataset.pipeline[1].update(scale=34), 12),
    "decoding": (lambda cfg: cfg.train_dataloader.dataset.update(decoding="full"), 12),
    "flip": (lambda cfg: cfg.train_dataloader.dataset.pipeline[-2].update(direction="vertical"), 6),
    "mean": (lambda cfg: cfg.model.update(data_preprocessor={"mean": [0, 0, 0]}), 12),
    "pixels": (lambda cfg: write_image(cfg.root / "train" / "wren" / "1.png", tint=0), 2),
    "name": (lambda cfg: (cfg.root / "train/wren/1.png").rename(cfg.root / "train/gull/9.png"), 0),
    "solver": (lambda cfg: cfg.model.head.update(solver="iterative"), 0),
}


@pytest.mark.parametrize("name", MODIFICATIONS)
def test_modification_invalidates_only_affected_rows(tmp_path, name):
    root = write_images(tmp_path / "images", {"train": 2, "val": 1})
    extractor, views = build_extractor_and_views(root, tmp_path / "cache")
    extractor.fill_cache("embeddings", views, range(12), "")
    modify, expected_count = MODIFICATIONS[name]
    extractor, views = build_extractor_and_views(root, tmp_path / "cache", modify)
    assert len(extractor.find_missing_rows("embeddings", views, range(12))) == expected_count


@pytest.fixture
def batch_sizes(monkeypatch):
    """The size of each batch that reaches the backbone."""
    sizes = []
    forward = TimmFeatures.forward

    def record_and_forward(self, images):
        sizes.append(len(images))
        return forward(self, images)

    monkeypatch.setattr(TimmFeatures, "forward", record_and_forward)
    return sizes


@pytest.mark.parametrize(
    ("model_type", "pass_count"), [("FineGrainedClassifier", 1), ("RefinementClassifier", 2)]
)
def test_cache_saves_backbone_passes_and_keeps_result(
    image_root, tmp_path, batch_sizes, model_type, pass_count
):
    options = {**STAGE_1_ONLY, "model.type": model_type}
    cached = train(build_tiny_config(image_root, tmp_path / "cached", options))
    # Two views of 12 training images, 6 validation images and 9 test images.
    assert sum(batch_sizes) == pass_count * (24 + 6 + 9)
    assert not (tmp_path / "cached" / "descriptor_cache").exists()
    batch_sizes.clear()
    options["train_cfg.cache"] = False
    uncached = train(build_tiny_config(image_root, tmp_path / "uncached", options))
    assert sum(batch_sizes) == pass_count * (3 * 12 + 6 + 9)
    torch.testing.assert_close(read_weights(cached.checkpoint), read_weights(uncached.checkpoint))
    assert len(cached.scores) == 2
    assert cached.scores == uncached.scores


@pytest.mark.parametrize("augmentation", ["ColorJitter", "Mixup"])
def test_random_augmentation_disables_cache_and_is_logged(
    image_root, tmp_path, batch_sizes, augmentation
):
    cfg = build_tiny_config(image_root, tmp_path, STAGE_1_ONLY)
    if augmentation == "Mixup":
        cfg.model.train_cfg = {"augments": {"type": "Mixup", "alpha": 0.8}}
    else:
        cfg.train_dataloader.dataset.pipeline.insert(1, {"type": augmentation, "brightness": 0.5})
    train(cfg)
    assert sum(batch_sizes) == 3 * 12 + 6 + 9
    log = next(tmp_path.glob("*/*.log")).read_text()
    assert augmentation in log.partition("uncached on the training images")[2].partition("\n")[0]


def test_full_disk_is_reported_after_first_batch(image_root, tmp_path, batch_sizes, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1000))
    with pytest.raises(UserError, match=r"GB free.*cache_dir"):
        train(build_tiny_config(image_root, tmp_path))
    assert sum(batch_sizes) == 8  # One batch is needed to measure the size of a row.
