"""The hash that names a cache table."""

import importlib

from dakb_mm.features import compute_fingerprint


def test_fingerprint_of_user_class_depends_on_its_source_file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source_path = tmp_path / "user_module.py"
    source_path.write_text("class UserNeck: ...\n")
    cls = importlib.import_module("user_module").UserNeck
    before = compute_fingerprint(cls)
    assert compute_fingerprint(cls) == before
    source_path.write_text("class UserNeck:\n    power = 2\n")
    assert compute_fingerprint(cls) != before
