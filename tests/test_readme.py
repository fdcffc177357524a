"""The config that the README opens with trains as it is written."""

import re
from pathlib import Path

from helpers import CLASSES, NO_WORKERS, REPOSITORY, write_image

from dakb_mm import Predictor
from dakb_mm.apis import load_config, train
from dakb_mm.models import DualAttention, KernelBilinearHead


def write_cub(root, images_per_class=4):
    """Write images and index files in CUB's layout, with every second image in the test split."""
    rows = []
    for label, name in enumerate(CLASSES):
        for index in range(images_per_class):
            path = f"{name}/{index}.png"
            write_image(root / "images" / path, label)
            rows.append((path, label + 1, index % 2))
    for column, name in enumerate(("images", "image_class_labels", "train_test_split")):
        lines = [f"{index + 1} {row[column]}\n" for index, row in enumerate(rows)]
        (root / f"{name}.txt").write_text("".join(lines))


def test_opening_config_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readme = (REPOSITORY / "README.md").read_text(encoding="utf-8")
    Path("mine.py").write_text(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    write_cub(Path("data/CUB_200_2011"))
    options = {
        "model.backbone.pretrained": False,
        "model.head.reduced_channels": 8,
        "train_cfg.max_epochs": 1,
        "param_scheduler": None,
        **NO_WORKERS,
    }
    for split in ("train", "val", "test"):
        options[f"{split}_dataloader.dataset.pipeline.1.scale"] = 40
        options[f"{split}_dataloader.dataset.pipeline.2.crop_size"] = 32
    result = train(load_config("mine.py", options=options))

    assert result.scores[0].image_count == 6
    network = Predictor("work_dirs/mine").network
    assert isinstance(network.neck, DualAttention)
    assert isinstance(network.head, KernelBilinearHead)
    assert network.head.fc.weight.any()
