"""A synthetic fine-grained image set, for the demo and for tests."""

import itertools
import random
import shutil
import uuid
from pathlib import Path

from mmpretrain.registry import DATASETS
from PIL import Image, ImageDraw

from ..images import ImageTable
from .base import IndexedDataset
from .class_directories import read_class_directories

_MARK_COLOURS = {"red": (225, 45, 40), "yellow": (240, 215, 50)}
_MARK_SHAPES = ("dots", "bars")
_HEAD_COLOURS = {"blue": (50, 100, 235), "white": (235, 235, 235)}
_IMAGES_PER_CLASS = {"train": 40, "val": 10, "test": 25}
_IMAGE_SIZE = 64
_CANVAS_SIZE = 256


@DATASETS.register_module()
class SyntheticBeetles(IndexedDataset):
    """Eight classes of drawn beetle, generated at ``data_root`` if it does not exist.

    Only the head's colour and the colour and shape of four small marks tell them apart. Body
    colour, background, position, size and angle are random. The arguments are those of
    ``IndexedDataset``.
    """

    def read_table(self, root: Path) -> ImageTable:
        if not root.exists():
            generate_beetles(root)
        return read_class_directories(root)


def generate_beetles(root: Path, seed: int = 0) -> None:
    """Write the dataset to ``root`` as ``split/class/`` directories, atomically."""
    # Several ranks may run this at once. Their images are identical, and the first rename succeeds.
    staging = root.with_name(f".{root.name}.{uuid.uuid4().hex}.partial")
    rng = random.Random(seed)
    for head, colour, shape in itertools.product(_HEAD_COLOURS, _MARK_COLOURS, _MARK_SHAPES):
        for split, count in _IMAGES_PER_CLASS.items():
            directory = staging / split / f"synthetic_{head}_head_{colour}_{shape}"
            directory.mkdir(parents=True)
            for index in range(count):
                _draw_scene(rng, head, colour, shape).save(directory / f"{index:03}.png")
    try:
        staging.replace(root)
    except OSError:
        shutil.rmtree(staging)
        if not root.is_dir():
            raise


def _sample_muted_colour(rng: random.Random, low: int, high: int) -> tuple[int, ...]:
    return tuple(rng.randint(low, high) for _ in range(3))


def _draw_scene(rng: random.Random, head: str, colour: str, shape: str) -> Image.Image:
    scene = Image.new("RGB", (_CANVAS_SIZE, _CANVAS_SIZE), _sample_muted_colour(rng, 100, 150))
    draw = ImageDraw.Draw(scene)
    for _ in range(12):
        x, y, width, height = (
            rng.randint(0, limit) for limit in (_CANVAS_SIZE, _CANVAS_SIZE, 50, 50)
        )
        draw.ellipse(
            (x - width, y - height, x + width, y + height), _sample_muted_colour(rng, 90, 160)
        )
    side = rng.randint(210, _CANVAS_SIZE)
    beetle = (
        _draw_beetle(rng, head, colour, shape).rotate(rng.uniform(-40, 40)).resize((side, side))
    )
    corner = tuple((_CANVAS_SIZE - side) // 2 + rng.randint(-25, 25) for _ in range(2))
    scene.paste(beetle, (corner[0], corner[1]), beetle)
    return scene.resize((_IMAGE_SIZE, _IMAGE_SIZE), Image.Resampling.LANCZOS)


def _draw_beetle(rng: random.Random, head: str, colour: str, shape: str) -> Image.Image:
    beetle = Image.new("RGBA", (_CANVAS_SIZE, _CANVAS_SIZE))
    draw = ImageDraw.Draw(beetle)
    for y in (105, 140, 175):
        draw.line((55, y + rng.randint(-12, 12), 201, y + rng.randint(-12, 12)), "black", 5)
    draw.ellipse((112, 48, 144, 80), _HEAD_COLOURS[head])
    draw.ellipse((76, 72, 180, 212), _sample_muted_colour(rng, 20, 75))
    # Both shapes cover about the same area, so the amount of colour does not reveal the shape.
    half_width, half_height = (10, 10) if shape == "dots" else (4, 20)
    draw_mark = draw.ellipse if shape == "dots" else draw.rectangle
    for centre_x, centre_y in itertools.product((108, 148), (116, 168)):
        x = centre_x + rng.randint(-4, 4)
        y = centre_y + rng.randint(-4, 4)
        box = (x - half_width, y - half_height, x + half_width, y + half_height)
        draw_mark(box, _MARK_COLOURS[colour])
    return beetle
