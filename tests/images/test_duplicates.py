import base64
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import write_images
from PIL import Image, ImageDraw, ImageOps

from dakb_cli import main
from dakb_mm.datasets.base import get_image_records
from dakb_mm.datasets.custom.own_images import OwnImages
from dakb_mm.images import (
    ImageIdentity,
    ImageRecord,
    duplicates,
    find_originals,
    group_duplicates,
    group_related_images,
    group_similar_images,
)


def make_scene(seed, size=(333, 250)):
    rng = np.random.default_rng(seed)
    cells = Image.fromarray(rng.integers(30, 226, (9, 12, 3), dtype=np.uint8))
    grain = rng.integers(0, 25, (size[1], size[0], 1), dtype=np.uint8)
    return Image.fromarray(np.minimum(cells.resize(size), 230) + grain)


def make_line_drawing(seed, color="black"):
    image = Image.new("RGB", (400, 300), "white")
    points = np.random.default_rng(seed).integers(50, 250, 6).tolist()
    ImageDraw.Draw(image).line(points, color, 3)
    return image


def make_exif(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


@pytest.fixture
def save_record(tmp_path):
    def save(image, suffix="bmp", **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.{suffix}"
        image.save(path, **options)
        return ImageRecord(path)

    return save


def test_perceptual_hash_has_the_stored_format(save_record):
    image = Image.new("RGB", (56, 28), (40, 40, 40))
    image.paste((200, 40, 40), (0, 0, 28, 28))
    luma = [87] * 6 + [81, 45] + [40] * 6
    blue = [101] * 3 + [114] + [128] * 3
    red = [208] * 3 + [168] + [128] * 3
    expected = bytes([1, 6, 56, 0, 28, 0, *luma * 14, *blue * 7, *red * 7])
    assert (
        save_record(image, "png", exif=make_exif(6)).identity.perceptual_hash
        == base64.b64encode(expected).decode()
    )


@pytest.mark.parametrize("draw", [make_scene, make_line_drawing])
def test_reencoded_and_resized_duplicates_match_their_original(save_record, draw):
    images = [draw(seed) for seed in range(4)]
    originals = [save_record(image) for image in images]
    for index, image in enumerate(images):
        width, height = image.size
        for duplicate in [
            save_record(image, "jpg", quality=50, comment="edited metadata"),
            save_record(image, "webp"),
            save_record(image.resize((width // 4, height // 4)), "jpg"),
            save_record(image.resize((width * 2, height * 2)), "jpg"),
            save_record(image.resize((224, 224))),
            save_record(image.rotate(90, expand=True), "jpg", exif=make_exif(6)),
        ]:
            assert group_duplicates([*originals, duplicate]) == [0, 1, 2, 3, index]


@pytest.mark.parametrize("orientation", range(2, 9))
def test_duplicate_matches_with_orientation_applied_or_dropped(save_record, orientation):
    image = make_scene(0)
    image.info["exif"] = make_exif(orientation).tobytes()
    tagged = save_record(image, "jpg", exif=make_exif(orientation))
    applied = save_record(ImageOps.exif_transpose(image))
    lost = save_record(image)
    assert group_duplicates([tagged, applied]) == group_duplicates([tagged, lost]) == [0, 0]
    assert (
        group_duplicates([applied, lost])
        == group_duplicates([save_record(image, "jpg"), applied])
        == [0, 0]
    )


def test_similar_images_are_not_duplicates(save_record):
    wide = make_scene(0, (500, 300))
    frames = [wide.crop((left, 0, left + 400, 300)) for left in (0, 8, 20)]
    occluded = frames[0].copy()
    ImageDraw.Draw(occluded).ellipse((200, 150, 220, 170), "black")
    others = [frames[0].convert("L"), frames[0].point(lambda level: level * 0.9), occluded]
    # These have the same luma.
    recolored = [
        make_line_drawing(0, color) for color in ((200, 50, 50), (20, 140, 60), (95, 95, 95))
    ]
    flat = [Image.new("RGB", (40, 40), (level,) * 3) for level in (100, 101, 102)]
    records = [save_record(image) for image in frames + others + recolored + flat]
    assert group_duplicates(records) == list(range(len(records)))


def test_tinted_noise_matches_only_its_duplicates(tmp_path, save_record):
    paths = sorted(write_images(tmp_path / "images", {"": 40}).rglob("*.png"))
    originals = list(map(ImageRecord, paths))
    saved = [save_record(Image.open(path), "jpg", quality=50) for path in paths[::4]]
    assert group_duplicates(originals + saved) == [*range(120), *range(0, 120, 4)]


def test_record_without_pixels_matches_only_by_digest(save_record):
    original = save_record(make_scene(0), "jpg")
    resaved = save_record(make_scene(0), "jpg", quality=60)
    retagged = save_record(make_scene(0), "jpg", comment="edited metadata")
    records = [original, retagged, resaved]

    def match_records(source, identity):
        return list(map(bool, find_originals(records, [ImageRecord(source, recorded=identity)])))

    assert match_records(original.source, original.identity) == [True, True, True]
    assert match_records("", original.identity) == [True, True, False]
    assert match_records(resaved.source, original.identity) == [True, True, False]
    assert match_records("", ImageIdentity(*original.identity[:2])) == [True, False, False]
    unknown = [
        ImageIdentity("a"),
        ImageIdentity("c", "?"),
        ImageIdentity("d", "B" * 400),
        ImageIdentity("e", "B" * 400),
    ]
    assert group_similar_images(unknown) == [0, 1, 2, 3]
    assert find_originals([original], []) == [None] and group_duplicates([]) == []


def make_machine_part(rng, is_scratched, noise=2):
    image = Image.new("RGB", (224, 224), (30, 30, 30))
    canvas = ImageDraw.Draw(image)
    canvas.ellipse((25, 25, 198, 198), (180, 180, 170))
    if is_scratched:
        x, y = rng.integers(70, 140, 2)
        canvas.line((x, y, x + 9, y + 6), (110, 110, 100), 2)
    return Image.fromarray(rng.normal(image, noise).clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize(
    ("suffix", "quality"), [("png", 0), ("jpg", 92), ("jpg", 75), ("webp", 90)]
)
def test_fixed_camera_images_are_not_excluded(tmp_path, monkeypatch, suffix, quality):
    rng = np.random.default_rng(0)
    verify = Mock(wraps=duplicates.verify_duplicate)
    monkeypatch.setattr(duplicates, "verify_duplicate", verify)
    for split, count in (("train", 10), ("test", 4)):
        for label, name in enumerate(("good", "bad")):
            directory = tmp_path / split / name
            directory.mkdir(parents=True)
            for index in range(count):
                make_machine_part(rng, label).save(directory / f"{index}.{suffix}", quality=quality)
    train = OwnImages(str(tmp_path), "train", holdout=0)
    test = OwnImages(
        str(tmp_path), "test", seen_images=get_image_records(train), model_classes=train.CLASSES
    )
    assert (len(train), len(test)) == (20, 8) and verify.call_count <= 28
    assert len(OwnImages(str(tmp_path), "val")) == 4
    assert len(set(group_related_images(get_image_records(train)))) == 20


def test_scratch_distinguishes_captures_and_duplicates_still_match(save_record):
    rng = np.random.default_rng(0)
    images = [make_machine_part(rng, index > 0, noise=0) for index in range(12)]
    captures = [save_record(image, "jpg", quality=92) for image in images]
    resaved = save_record(Image.open(captures[3].source), "jpg", quality=92)
    others = [
        save_record(make_machine_part(rng, True), "png"),
        save_record(images[5], "jpg", quality=60),
        resaved,
    ]
    assert group_duplicates(captures + others) == [*range(13), 5, 3]


def test_reencoding_with_the_same_settings_gives_a_duplicate(save_record):
    for quality in (50, 75, 95):
        original = save_record(make_scene(0), "jpg", quality=quality)
        resaved = save_record(Image.open(original.source), "jpg", quality=quality)
        assert group_duplicates([original, resaved]) == [0, 0]


def test_data_check_reports_a_mirrored_duplicate_in_another_split(tmp_path, capsys):
    images = {
        "train/a": make_scene(0),
        "train/b": make_scene(1),
        "valid/a": ImageOps.mirror(make_scene(0)),
    }
    for directory, image in images.items():
        (tmp_path / directory).mkdir(parents=True)
        image.save(tmp_path / directory / "0.jpg")
    assert main(["data", "check", str(tmp_path)]) == 1
    assert f"{tmp_path}/train/a/0.jpg = {tmp_path}/valid/a/0.jpg" in capsys.readouterr().out
