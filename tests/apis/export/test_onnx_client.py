import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import REPOSITORY
from PIL import ExifTags, Image, ImageCms

from dakb_mm.apis.export import onnx_client
from dakb_mm.images import decode_image


@pytest.fixture(scope="module")
def session(joined_run, get_onnx_path):
    return onnxruntime.InferenceSession(get_onnx_path(joined_run))


def test_manual_quotes_the_client_verbatim():
    manual = (REPOSITORY / "docs/deploying.md").read_text(encoding="utf-8")
    source = Path(onnx_client.__file__).read_text(encoding="utf-8")
    assert source in re.findall(r"```python\n(.*?)```", manual, re.DOTALL)


def test_client_decodes_as_the_package_does(session, tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (20, 30, 4), dtype=np.uint8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # This profile swaps the red and green primaries.
    profile = srgb.replace(b"rXYZ", b"----").replace(b"gXYZ", b"rXYZ").replace(b"----", b"gXYZ")
    image.save(tmp_path / "transparent.png", exif=exif, icc_profile=profile)
    image.convert("LA").save(tmp_path / "grey.png")
    image.convert("RGB").quantize(8).save(tmp_path / "palette.png", transparency=3)
    rotated = tmp_path / "rotated.jpg"
    image.convert("RGB").save(rotated, exif=exif, icc_profile=profile)
    image.convert("CMYK").save(tmp_path / "cmyk.jpg")
    assert (decode_image(rotated) != decode_image(rotated, srgb=False)).any()
    for path in tmp_path.iterdir():
        pixels = onnx_client.read_photo(session, path).astype(int)
        assert np.abs(pixels - decode_image(path)).max() <= 1, path


def test_client_rejects_16_bit_images(session, tmp_path):
    Image.fromarray(np.full((9, 9), 40000, np.uint16)).save(tmp_path / "16_bit.png")
    with pytest.raises(ValueError, match="over 8 bits"):
        onnx_client.read_photo(session, tmp_path / "16_bit.png")
