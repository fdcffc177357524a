import base64
import struct

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps

from dakb_mm.images import ImageIdentity, ImageRecord, group_similar_images, merge_augmented_groups
from dakb_mm.images.similarity import HashMatrix


def make_scene(rng):
    cells = rng.integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize((96, 96), Image.Resampling.BICUBIC)


def make_augmented(image, rng):
    rotated = image.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR)
    mirrored = ImageOps.mirror(rotated) if rng.random() < 0.5 else rotated
    return ImageEnhance.Brightness(mirrored).enhance(rng.uniform(0.75, 1.25))


def get_first_indices(records, groups=None):
    merged = merge_augmented_groups(records, groups or range(len(records)))
    return [merged.index(group) for group in merged]


@settings(max_examples=10)
@given(st.integers(0, 2**31))
def test_augmented_versions_are_merged_and_other_images_are_not(seed):
    rng = np.random.default_rng(seed)
    scenes = [make_scene(rng) for _ in range(8)]
    records = [
        ImageRecord(make_augmented(image, rng), "ab"[index % 2])
        for index, image in enumerate(scenes)
        for _ in range(3)
    ]
    assert get_first_indices(records) == [3 * (index // 3) for index in range(24)]


def test_input_groups_are_not_split():
    rng = np.random.default_rng(0)
    first = make_scene(rng)
    second = make_scene(rng)
    records = [
        ImageRecord(make_augmented(image, rng), "a") for image in (first, first, second, second)
    ]
    assert get_first_indices(records, [0, 1, 1, 3]) == [0, 0, 0, 0]


def test_fixed_camera_and_blank_images_are_not_merged():
    rng = np.random.default_rng(0)
    background = make_scene(rng)
    records = [ImageRecord(make_augmented(background, rng), label) for label in "aaabbb"]
    records += [ImageRecord(Image.new("RGB", (40, 40), (level,) * 3), "c") for level in (90, 160)]
    assert get_first_indices(records) == list(range(8))


def make_identities(cells):
    """Return identities of 280 image 280 images whose perceptual hashes have these cells."""
    header = struct.pack("<BBHH", 1, 1, 280, 280)
    hashes = (base64.b64encode(header + row.tobytes()).decode() for row in cells.astype(np.uint8))
    return [ImageIdentity(str(index), text) for index, text in enumerate(hashes)]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 5), max_size=60))
def test_group_id_is_the_index_of_the_first_similar_image(sources):
    rng = np.random.default_rng(0)
    cells = rng.integers(0, 255, (6, 294))[sources] + rng.integers(0, 2, (len(sources), 294))
    assert group_similar_images(make_identities(cells)) == [
        sources.index(source) for source in sources
    ]


def test_comparison_count_is_linear_for_similar_and_blank_images(monkeypatch):
    pair_counts = []
    match_pairs = HashMatrix.match_pairs

    def count_and_match(matrix, first, second):
        pair_counts.append(len(first))
        return match_pairs(matrix, first, second)

    monkeypatch.setattr(HashMatrix, "match_pairs", count_and_match)
    rng = np.random.default_rng(0)
    base = rng.integers(50, 200, 294)
    similar = base + rng.integers(-8, 9, (1000, 294))
    saved = np.vstack([similar, np.tile(base, (1000, 1))]) + rng.integers(0, 2, (2000, 294))
    groups = group_similar_images(
        make_identities(np.vstack([similar, saved, np.full((1000, 294), 128)]))
    )
    assert groups == [*range(1000), *range(1000), *[2000] * 1000, *[3000] * 1000]
    assert sum(pair_counts) <= 16 * len(groups)
