import io
import struct
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pi_heif
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from dakb_mm.datasets.transforms import Preprocessing
from dakb_mm.images import (
    ImageRecord,
    UnusableImageError,
    decode_image,
    group_duplicates,
    raise_pixel_limit,
)

# Stored encodings of make_scene(), since pi-heif cannot encode.
HEIC_DIRECTORY = Path(__file__).parent / "heic"
PILLOW_DEFAULT_LIMIT = 89_478_485
LIMIT_AFTER_IMPORT = Image.MAX_IMAGE_PIXELS
SUFFIXES = ["jpg", "png", "webp", "tif", "bmp", "gif", "ppm", "jp2", "avif", "heic"]
# The transform that a camera applies to the stored pixels for each EXIF orientation.
STORAGE_TRANSFORMS = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


@pytest.fixture(autouse=True)
def default_pixel_limit(monkeypatch):
    """Isolate each test from ``raise_pixel_limit``, which every command calls."""
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", PILLOW_DEFAULT_LIMIT)
    monkeypatch.setenv("DAKB_MM_RAISE_PIXEL_LIMIT", "")


def make_scene(size=(96, 64)):
    cells = np.random.default_rng(0).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return np.array(Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC))


def save_image(pixels, path, **options):
    if path.suffix == ".heic":
        path.write_bytes((HEIC_DIRECTORY / "orientation_1.heic").read_bytes())
    else:
        Image.fromarray(pixels).save(path, **options)
    return path


def open_image(path):
    return pi_heif.HeifImageFile(path) if path.suffix == ".heic" else Image.open(path)


def decode_from_all_sources(path):
    pixels = decode_image(path)
    assert pixels.dtype == np.uint8 and pixels.flags.writeable
    assert np.array_equal(decode_image(path.read_bytes()), pixels)
    with open_image(path) as image:
        assert np.array_equal(decode_image(image), pixels)
        image.load()
        assert np.array_equal(decode_image(image), pixels)
    return pixels


def compute_error(pixels, expected):
    return np.abs(pixels.astype(float) - np.atleast_3d(expected))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp", "ppm"])
def test_common_formats_match_opencv(tmp_path, suffix):
    path = save_image(make_scene(), tmp_path / f"image.{suffix}")
    assert compute_error(decode_from_all_sources(path), cv2.imread(str(path))[..., ::-1]).max() <= 1


def test_real_opaque_files_match_opencv(real_data):
    paths = sorted((real_data / "image_formats").rglob("*.*"))
    assert len(paths) > 10
    for path in paths:
        decode_from_all_sources(path)
        pixels = decode_image(path, srgb=False)
        with Image.open(path) as image:
            if not image.has_transparency_data:
                assert compute_error(pixels, cv2.imread(str(path))[..., ::-1]).max() <= 2, path


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif"])
@pytest.mark.parametrize("orientation", STORAGE_TRANSFORMS)
def test_exif_orientation_is_applied(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    path = save_image(
        STORAGE_TRANSFORMS[orientation](make_scene()),
        tmp_path / f"image.{suffix}",
        exif=exif.tobytes(),
    )
    assert compute_error(decode_from_all_sources(path), make_scene()).mean() < 6


@pytest.mark.parametrize("suffix", ["jpg", "webp", "avif"])
@pytest.mark.parametrize(
    "xmp", [b'<a tiff:Orientation="6"/>', b"<tiff:Orientation>6</tiff:Orientation>"]
)
def test_xmp_orientation_is_applied(tmp_path, suffix, xmp):
    path = save_image(STORAGE_TRANSFORMS[6](make_scene()), tmp_path / f"image.{suffix}", xmp=xmp)
    assert compute_error(decode_from_all_sources(path), make_scene()).mean() < 6


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_malformed_exif_is_ignored(tmp_path, suffix):
    path = save_image(make_scene(), tmp_path / f"image.{suffix}", exif=b"Exif\0\0not really tags")
    assert compute_error(decode_from_all_sources(path), make_scene()).mean() < 6


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_alpha_is_composited_on_white(tmp_path, suffix):
    rgba = np.random.default_rng(0).integers(0, 256, (20, 30, 4), dtype=np.uint8)
    rgba[:5, :, 3] = 0
    alpha = rgba[..., 3:] / 255
    pixels = decode_from_all_sources(save_image(rgba, tmp_path / f"image.{suffix}", lossless=True))
    assert compute_error(pixels, rgba[..., :3] * alpha + 255 * (1 - alpha)).max() <= 1
    assert np.array_equal(decode_image(rgba), pixels)


@pytest.mark.parametrize(("name", "step"), [("a.gif", 1), ("a.png", 1), ("a.png", 257)])
def test_transparent_color_becomes_white(tmp_path, name, step):
    gray = (np.array([[0, 100, 200]]) * step).astype(np.uint8 if step == 1 else np.uint16)
    path = save_image(gray, tmp_path / name, transparency=0)
    assert decode_from_all_sources(path)[0, :, 1].tolist() == [255, 100, 200]


def make_full_range_scene():
    pixels = make_scene()
    pixels[0, :2] = [[0], [255]]
    return pixels


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
@pytest.mark.parametrize("step", [1, 4, 16, 64, 257])
def test_high_depth_gray_keeps_its_contrast(tmp_path, suffix, step):
    gray = make_full_range_scene()[..., 0]
    path = save_image(gray.astype(np.uint16) * step, tmp_path / f"scan.{suffix}")
    assert compute_error(decode_from_all_sources(path), gray).max() == 0


@pytest.mark.parametrize(
    ("scale", "offset"), [(1 / 255, 0), (1, 0), (16, 0), (1e-6, 0), (0.02, -2), (1e4, 0)]
)
def test_floating_point_keeps_its_contrast(tmp_path, scale, offset):
    gray = make_full_range_scene()[..., 0]
    values = (gray.astype(float) * scale + offset).astype(np.float32)
    values[1, 0] = np.nan
    gray[1, 0] = 0
    assert (
        compute_error(
            decode_from_all_sources(save_image(values, tmp_path / "scan.tif")), gray
        ).max()
        <= 1
    )


@pytest.mark.parametrize(
    ("name", "step", "channels"),
    [
        ("a.png", np.uint16(16), 3),
        ("a.png", np.uint16(16), 4),
        ("a.png", np.uint16(257), 3),
        ("a.tif", np.uint16(4), 3),
        ("a.tif", np.uint16(257), 4),
        ("a.tif", np.float32(1 / 255), 3),
        ("a.tif", np.float64(1 / 255), 3),
    ],
)
def test_high_depth_color_keeps_its_contrast(tmp_path, name, step, channels):
    expected = make_full_range_scene()
    bgra = np.dstack([expected[..., ::-1], np.full(expected.shape[:2], 255, np.uint8)])
    if channels == 4:
        bgra[-1, :, 3] = 0
        expected[-1] = 255
    cv2.imwrite(str(tmp_path / name), bgra[..., :channels].astype(step.dtype) * step)
    assert compute_error(decode_image(tmp_path / name), expected).max() <= 1


def test_lab_and_cmyk_are_converted_to_rgb(tmp_path):
    image = Image.fromarray(make_scene())
    profiles = map(ImageCms.createProfile, ("sRGB", "LAB"))
    ImageCms.profileToProfile(image, *profiles, outputMode="LAB").save(tmp_path / "lab.tif")
    image.convert("CMYK").save(tmp_path / "cmyk.jpg")
    for path in tmp_path.iterdir():
        assert compute_error(decode_from_all_sources(path), make_scene()).mean() < 3


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(40, 300), st.integers(40, 300), st.integers(20, 120), st.sampled_from([1, 6]))
def test_drafted_jpeg_keeps_shorter_side_and_matches_block_reduction(
    width, height, side, orientation
):
    exif = Image.Exif()
    file = io.BytesIO()
    exif[274] = orientation
    Image.fromarray(make_scene((width, height))).save(file, "JPEG", quality=95, exif=exif)
    image = Image.open(file)
    drafted = decode_image(image, side)
    assert image.size == (width, height)
    assert min(side, width, height) <= min(drafted.shape[:2]) <= max(2 * side, 38)
    assert compute_error(drafted, decode_image(image.copy(), side)).mean() < 1.5


def test_shared_pil_image_is_not_modified_by_threads(tmp_path):
    path = save_image(make_scene((400, 300)), tmp_path / "image.jpg")
    with Image.open(path) as image, ThreadPoolExecutor(4) as pool:
        for pixels in pool.map(lambda _: decode_image(image, 50), range(20)):
            assert np.array_equal(pixels, decode_image(path, 50))
        assert np.array_equal(image, decode_image(path))
        decode_image(image)[:] = 0
        assert np.array_equal(image, decode_image(path))


def test_current_frame_of_a_pil_image_is_decoded(tmp_path):
    second = [Image.fromarray(255 - make_scene())]
    path = save_image(make_scene(), tmp_path / "pages.tif", save_all=True, append_images=second)
    with Image.open(path) as image:
        image.seek(1)
        assert np.array_equal(decode_image(image), 255 - make_scene())
    assert np.array_equal(decode_image(path), make_scene())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_truncated_file_is_reported_as_damaged(tmp_path, suffix):
    noise = np.random.default_rng(0).integers(0, 256, (64, 96, 3), dtype=np.uint8)
    path = save_image(noise, tmp_path / f"image.{suffix}")
    assert decode_image(path).shape == noise.shape
    content = path.read_bytes()
    # The last 0.1% of this PNG file holds no pixel data, so Pillow does not need it.
    for fraction in (0, 0.01, 0.5, 0.998 if suffix == "png" else 0.999):
        path.write_bytes(content[: int(fraction * len(content))])
        with pytest.raises(UnusableImageError, match=r"^damaged or not an image$"):
            decode_image(path, 16)
    if suffix not in ("webp", "avif", "heic"):  # Those already fail to open.
        with Image.open(path) as image, pytest.raises(UnusableImageError, match="damaged"):
            decode_image(image)


@pytest.mark.parametrize("suffix", [suffix for suffix in SUFFIXES if suffix != "heic"])
def test_pillow_pixel_limit_applies_until_it_is_raised(tmp_path, monkeypatch, suffix):
    path = save_image(make_scene(), tmp_path / f"image.{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(UnusableImageError, match=r"MAX_IMAGE_PIXELS=100: .*raise_pixel_limit"):
        decode_image(path, 32)
    assert Image.MAX_IMAGE_PIXELS == 100
    raise_pixel_limit()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert decode_image(path, 32).shape == (32, 48, 3)


def test_avif_frame_limit_is_not_reported_as_damage(tmp_path, monkeypatch):
    path = save_image(make_scene(), tmp_path / "image.avif")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 96 * 64)
    try:
        decode_image(path)  # Older versions of Pillow have no frame limit.
    except UnusableImageError as error:
        assert "MAX_IMAGE_PIXELS=6144" in str(error)


def test_import_keeps_the_pillow_limit():
    assert LIMIT_AFTER_IMPORT == PILLOW_DEFAULT_LIMIT


@pytest.mark.filterwarnings("error")
def test_200_megapixel_jpeg_opens_silently_once_a_parent_raises_the_limit(tmp_path):
    path = tmp_path / "phone.jpg"
    Image.new("L", (16_320, 12_240)).save(path)
    with pytest.raises(UnusableImageError, match="MAX_IMAGE_PIXELS"):
        decode_image(path, 224)
    raise_pixel_limit()
    # A spawned worker starts with its parent's environment and Pillow's default limit.
    Image.MAX_IMAGE_PIXELS = PILLOW_DEFAULT_LIMIT
    assert decode_image(path, 224).shape == (1530, 2040, 3)


@pytest.mark.parametrize("suffix", [suffix for suffix in SUFFIXES if suffix != "heic"])
def test_in_place_edit_of_an_opened_image_is_decoded(tmp_path, suffix):
    options = {"compression": "tiff_lzw"} if suffix == "tif" else {}
    path = save_image(make_scene(), tmp_path / f"image.{suffix}", **options)
    image = Image.open(io.BytesIO(path.read_bytes()))
    image.paste(0, (0, 0, 40, 40))
    assert np.array_equal(decode_image(image), image.convert("RGB"))


def test_draft_that_the_caller_chose_is_decoded(tmp_path):
    with Image.open(save_image(make_scene(), tmp_path / "image.jpg")) as image:
        image.draft(None, (48, 32))
        assert decode_image(image).shape == (32, 48, 3)


@pytest.mark.parametrize(
    "name", [*(f"orientation_{value}" for value in STORAGE_TRANSFORMS), "xmp", "wide_colours"]
)
def test_heic_orientation_and_profile_are_applied(name):
    assert (
        compute_error(decode_from_all_sources(HEIC_DIRECTORY / f"{name}.heic"), make_scene()).mean()
        < 4
    )


def test_all_source_types_decode_identically_and_repeatedly(tmp_path):
    path = save_image(make_scene(), tmp_path / "image.png")
    tensor = torch.from_numpy(make_scene())
    preprocessing = Preprocessing([{"type": "Resize", "scale": (32, 32)}])
    with path.open("rb") as file:
        file.read(5)
        sources = [path, path.read_bytes(), file, make_scene(), tensor, tensor.permute(2, 0, 1)]
        for source in sources * 2:
            assert np.array_equal(decode_image(source), make_scene())
            assert torch.equal(preprocessing.pixels(source), preprocessing.pixels(path))
        assert group_duplicates(list(map(ImageRecord, sources))) == [0] * len(sources)
        assert file.tell() == 5


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))


def build_profile(tags, space=b"RGB "):
    """Return an ICC profile with sRGB's header and these tags."""
    start = 132 + 12 * len(tags)
    table = b""
    data = b""
    for name, content in tags.items():
        table += struct.pack(">4sII", name, start + len(data), len(content))
        data += content + bytes(-len(content) % 4)
    header = SRGB.tobytes()[4:16] + space + SRGB.tobytes()[20:128]
    return (
        struct.pack(">I", start + len(data)) + header + struct.pack(">I", len(tags)) + table + data
    )


def build_gamma_curve(value):
    return struct.pack(">4s4xIH", b"curv", 1, round(256 * value))


def make_wide_gamut_scene():
    """Return make_scene() converted to a profile with Display P3 primaries, and that profile."""
    primaries = (0.515, 0.241, -0.001), (0.292, 0.692, 0.042), (0.157, 0.067, 0.784)
    tags = dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), build_gamma_curve(2.2))
    for name, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), primaries, strict=True):
        tags[name] = struct.pack(">4s4x3i", b"XYZ ", *(round(65536 * value) for value in xyz))
    profile = build_profile(tags)
    wide = ImageCms.profileToProfile(Image.fromarray(make_scene()), SRGB, io.BytesIO(profile))
    return np.array(wide), profile


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_icc_profile_is_applied_only_by_srgb_decodings(tmp_path, suffix):
    wide, profile = make_wide_gamut_scene()
    options = {} if suffix == "tif" else {"quality": 98}
    path = save_image(wide, tmp_path / f"image.{suffix}", icc_profile=profile, **options)
    untagged = save_image(wide, tmp_path / f"untagged.{suffix}", **options)
    assert (
        compute_error(decode_from_all_sources(path), make_scene()).mean()
        < 3
        < compute_error(wide, make_scene()).mean() / 2
    )
    for decoding in ("draft", "full"):
        assert np.array_equal(
            Preprocessing([], decoding).load(path)[..., ::-1], decode_image(untagged)
        )
        assert np.array_equal(
            Preprocessing([], f"{decoding}-srgb").load(path)[..., ::-1], decode_image(path)
        )
    assert (
        ImageRecord(path).identity.perceptual_hash == ImageRecord(untagged).identity.perceptual_hash
    )
    for duplicate in (
        save_image(make_scene(), tmp_path / "a.png"),
        save_image(wide, tmp_path / "b.jpg", quality=60),
    ):
        assert group_duplicates([ImageRecord(path), ImageRecord(duplicate)]) == [0, 0]


def test_gray_and_cmyk_profiles_are_applied(tmp_path):
    linear = build_profile({b"kTRC": build_gamma_curve(1)}, b"GRAY")
    gray = save_image(np.full((8, 8), 55, np.uint8), tmp_path / "gray.png", icc_profile=linear)
    assert compute_error(decode_from_all_sources(gray), 128).max() <= 1
    # A CMYK to XYZ lookup table that maps every input to black.
    ramp = bytes(range(256))
    unit = (65536 * np.eye(3)).astype(">i4").tobytes()
    lookup = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + unit + ramp * 4 + bytes(48) + ramp * 3
    cmyk = build_profile({b"A2B0": lookup}, b"CMYK")
    Image.new("CMYK", (8, 8)).save(tmp_path / "cmyk.jpg", icc_profile=cmyk)
    assert (
        decode_image(tmp_path / "cmyk.jpg").max()
        < 20
        < decode_image(tmp_path / "cmyk.jpg", srgb=False).min()
    )


@pytest.mark.parametrize(
    "profile",
    [
        SRGB.tobytes(),
        SRGB.tobytes()[:200],
        b"junk",
        build_profile({b"kTRC": build_gamma_curve(1)}, b"GRAY"),
    ],
    ids=["sRGB", "truncated", "invalid", "gray"],
)
def test_srgb_or_invalid_profile_changes_nothing(tmp_path, profile):
    assert np.array_equal(
        decode_image(save_image(make_scene(), tmp_path / "a.png", icc_profile=profile)),
        make_scene(),
    )


def test_each_error_names_its_cause(tmp_path):
    raise_pixel_limit()
    bitmap = save_image(make_scene(), tmp_path / "image.bmp").read_bytes()

    def make_oversized(side):
        return bitmap[:18] + struct.pack("<ii", side, side) + bitmap[26:]

    with Image.open(save_image(make_scene(), tmp_path / "image.png")) as closed:
        pass
    postscript = save_image(make_scene(), tmp_path / "drawing.eps")
    for source, cause in [
        (make_oversized(20_000), "20000 x 20000 is over the limit of 250 megapixels"),
        (make_oversized(40_000), "over the limit of 250 megapixels"),
        (make_scene((510, 10)), "510 x 10 is thinner than the limit of 50 to 1"),
        (tmp_path / "absent.jpg", "missing"),
        (tmp_path, "damaged or not an image"),
        (postscript, "damaged or not an image"),
        (Image.open(io.BytesIO(postscript.read_bytes())), "damaged or not an image"),
        (closed, "its file was closed"),
        (make_scene() / 255, "give uint8 RGB"),
        (torch.zeros(3, 8, 8), "give a uint8 tensor"),
        (torch.zeros(2, 3, 8, 8, dtype=torch.uint8), "give a uint8 tensor"),
        (io.StringIO("text"), "give a file that is open in binary mode"),
        (b"text", "damaged or not an image"),
        (None, "give a path, bytes, an open binary file, a PIL image, or a uint8 array or tensor"),
    ]:
        with pytest.raises(UnusableImageError, match=f"^{cause}"):
            decode_image(source)
