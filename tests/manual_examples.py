"""Runs the manual's examples on a tiny network."""

import json
import re
from pathlib import Path

import numpy as np
from helpers import CLASSES, REPOSITORY
from PIL import Image

# A random test_resnet has 96 output channels.
_TINY_REPLACEMENTS = {
    '"resnet18.tv_in1k", pretrained=True': '"test_resnet", pretrained=False',
    "in_channels=512": "in_channels=96",
    "reduced_channels=128": "reduced_channels=16",
    "scale=224": "scale=64",
    "batch_size=32": "batch_size=8",
}


def read_examples(page, language="python"):
    """Return a page's code blocks, with the backbone, images and batches made tiny."""
    text = (REPOSITORY / "docs" / page).read_text(encoding="utf-8")
    for original, replacement in _TINY_REPLACEMENTS.items():
        text = text.replace(original, replacement)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def write_config(path, text):
    Path(path).write_text(text + "randomness = dict(seed=0)\n")


def write_multi_label_data(root):
    """Write images that have label ``i`` if they have a stripe of colour channel ``i``."""
    rng = np.random.default_rng(0)
    (root / "images").mkdir(parents=True)
    for split, indices in {"train": range(32), "val": range(32, 48)}.items():
        samples = []
        for index in indices:
            labels = [channel for channel in range(3) if index >> channel & 1]
            pixels = rng.integers(0, 100, (40, 40, 3), dtype=np.uint8)
            for channel in labels:
                pixels[13 * channel : 13 * (channel + 1), :, channel] += 150
            Image.fromarray(pixels).save(root / f"images/{index}.jpg")
            samples.append({"img_path": f"images/{index}.jpg", "gt_label": labels})
        annotations = {"metainfo": {"classes": CLASSES}, "data_list": samples}
        (root / f"{split}.json").write_text(json.dumps(annotations))
