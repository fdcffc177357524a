import hashlib
from unittest.mock import Mock

import pytest
from helpers import write_image

from dakb_mm.images import (
    ImageIdentity,
    ImageRecord,
    identity,
    inspect_images,
    require_decodable_images,
)
from dakb_mm.utils.errors import UserError


def test_digest_hashes_the_content_or_else_the_path(tmp_path):
    path = write_image(tmp_path / "a.png")
    absent = str(tmp_path / "b.png")
    present, missing = inspect_images([ImageRecord(path), ImageRecord(absent)])
    assert present.digest == hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    assert len(present.perceptual_hash) == 400
    assert missing == ImageIdentity(hashlib.sha256(absent.encode()).hexdigest()[:16])


def test_record_decodes_its_file_once(tmp_path, monkeypatch):
    load_image = Mock(wraps=identity.load_image)
    monkeypatch.setattr(identity, "load_image", load_image)
    path = write_image(tmp_path / "a.jpg", size=(200, 200))
    records = [ImageRecord(path)] * 2
    require_decodable_images(records)
    assert (
        len(set(inspect_images([*records, records[0].copy_with_label("gull")])))
        == load_image.call_count
        == 1
    )
    path.write_bytes(path.read_bytes()[:3000])
    assert ImageRecord(path).problem == "damaged or not an image"


def test_every_undecodable_file_is_listed_until_repaired(tmp_path):
    def check_files():
        require_decodable_images([ImageRecord(tmp_path / name) for name in ("a.png", "b.png")])

    with pytest.raises(UserError, match="all 2 listed images are missing"):
        check_files()
    (tmp_path / "a.png").write_text("<html>not an image</html>")
    with pytest.raises(UserError, match=r"2 image\(s\).*\n.*a.png: damaged.*\n.*b.png: missing"):
        check_files()
    write_image(tmp_path / "a.png")
    write_image(tmp_path / "b.png")
    check_files()
