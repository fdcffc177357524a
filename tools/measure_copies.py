"""Measure how often duplicate detection matches altered copies and different captures."""

import argparse
import random
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from dakb_mm.datasets.file_tree import list_images
from dakb_mm.images import ImageRecord, decode_image, find_originals, group_duplicates

SAMPLE_SIZE = 200


def scale_image(image: Image.Image, factor: float) -> Image.Image:
    return image.resize((round(image.width * factor), round(image.height * factor)))


def shift_image(image: Image.Image, fraction: float) -> Image.Image:
    step = max(1, round(image.width * fraction))
    return Image.fromarray(np.pad(np.asarray(image), ((0, 0), (0, step), (0, 0)), "edge")[:, step:])


def draw_scratch(image: Image.Image) -> Image.Image:
    """Draw a line of 2 x 30 pixels at the center, 80 levels lighter or darker."""
    x = image.width // 2
    y = image.height // 2
    line = Image.new("1", image.size)
    ImageDraw.Draw(line).line((x, y, x + 24, y + 18), 1, 2)
    is_dark = np.asarray(image)[y : y + 18, x : x + 24].mean() < 128
    return Image.composite(image.point(lambda level: level + (80 if is_dark else -80)), image, line)


# Each function returns the altered image, and the file suffix and quality to save it with.
ALTERATIONS: dict[str, Callable[[Image.Image], tuple[Image.Image, str, int]]] = {
    "JPEG at quality 50": lambda image: (image, "jpg", 50),
    "WebP": lambda image: (image, "webp", 75),
    "half the size": lambda image: (scale_image(image, 0.5), "jpg", 75),
    "a quarter of the size, at quality 50": lambda image: (scale_image(image, 0.25), "jpg", 50),
    "squashed to 224 x 224": lambda image: (image.resize((224, 224)), "jpg", 75),
    "mirrored": lambda image: (ImageOps.mirror(image), "jpg", 75),
    "rotated by 90 degrees": lambda image: (image.rotate(90, expand=True), "jpg", 75),
    "another capture, with a scratch": lambda image: (draw_scratch(image), "jpg", 90),
    "another capture, moved by 2%": lambda image: (shift_image(image, 0.02), "bmp", 0),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+")
    paths = list_images(parser.parse_args().directories)
    references = list(map(ImageRecord, paths))
    for index, first in enumerate(group_duplicates(references)):
        if first != index:
            print(f"Copies: {paths[first]} and {paths[index]}")
    sampled_paths = random.Random(1).sample(paths, min(SAMPLE_SIZE, len(paths)))
    sample = [Image.fromarray(decode_image(path)) for path in sampled_paths]
    with tempfile.TemporaryDirectory() as directory:
        for name, alter in ALTERATIONS.items():
            files = []
            for index, (image, suffix, quality) in enumerate(map(alter, sample)):
                files.append(str(Path(directory, f"{index}.{suffix}")))
                image.save(files[-1], quality=quality)
            originals = find_originals(list(map(ImageRecord, files)), references)
            print(f"{name}: {sum(map(bool, originals))} of {len(sample)} matched")


if __name__ == "__main__":
    main()
