"""A tiny model and synthetic images, for the tools that exercise prediction."""

from pathlib import Path

import numpy as np
from PIL import Image

from dakb_mm.apis import load_config, train


def write_images(root: Path, count: int, images_per_directory: int) -> None:
    """Write ``count`` noise images of 32 by 32 pixels, with one tint per subdirectory."""
    generator = np.random.default_rng(count)
    for index in range(count):
        directory_index = index // images_per_directory
        pixels = generator.integers(0, 100, (32, 32, 3), dtype=np.uint8)
        pixels[..., directory_index % 3] += 150
        path = root / f"tint_{directory_index:03}" / f"{index:06}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, compress_level=0)


def train_tiny_model(directory: Path) -> Path:
    """Fit a classifier in closed form on an untrained ViT, and return its work dir."""
    # These are the paths in the examples of docs/deploying.md.
    data_root = directory / "photos"
    work_dir = directory / "work_dirs/photos"
    write_images(data_root, 36, 12)
    options = {
        "model.backbone.model_name": "test_vit",
        "model.backbone.pretrained": False,
        "model.head.reduced_channels": 8,
    }
    cfg = load_config(
        "dakb_dinov2_own", data_root=data_root, work_dir=work_dir, image_size=32, options=options
    )
    train(cfg)
    return work_dir
