"""The annotation store of ``dakb label``, as training and the other commands read it."""

import shutil
from pathlib import Path

import pytest
from helpers import (
    HOSTILE_CLASSES,
    add_png_comment,
    read_files,
    run_dakb,
    write_image,
    write_images,
)

from dakb_mm.datasets.custom.annotation_store import AnnotationRecord, AnnotationStore
from dakb_mm.datasets.custom.own_images import read_image_table
from dakb_mm.images import ImageRecord
from dakb_mm.utils.errors import UserError

ONE_PIXEL_PPM = b"P6 1 1 255 abc"
# Every release must read this text. Never change it.
STORED_CSV = (
    "\ufeffpath,label,confirmed,typical,digest,pixels,bytes\r\n"
    ",heron,,,,,\r\n"
    "day 1/a.ppm,'=gull,yes,no,sha256:6ef8e159c1ceb016,sha256:aec0c10c15d47d98,14\r\n"
)


def store_labels(root, labels, is_confirmed=False, is_randomly_sampled=True):
    store = AnnotationStore(root)
    records = [
        store.create_record(ImageRecord(str(root / path)), label, is_confirmed, is_randomly_sampled)
        for path, label in labels.items()
    ]
    store.update_records([], records)


def read_labels(root, label_column=None):
    rows = read_image_table(root, label_column).rows
    return {Path(row.path).name: row.label for row in rows if row.label}


@pytest.fixture
def pool(tmp_path):
    for index in range(4):
        write_image(tmp_path / "pool" / f"{index}.png", size=(40 + index, 36))
    return tmp_path / "pool"


def test_stored_format_is_written_and_read(tmp_path):
    (tmp_path / "day 1").mkdir()
    (tmp_path / "day 1/a.ppm").write_bytes(ONE_PIXEL_PPM)
    AnnotationStore(tmp_path).update_records([], [AnnotationRecord("", "heron")])
    store_labels(tmp_path, {"day 1/a.ppm": "=gull"}, is_confirmed=True, is_randomly_sampled=False)
    assert (tmp_path / "dakb_labels.csv").read_bytes().decode() == STORED_CSV

    table = read_image_table(tmp_path)
    (row,) = table.rows
    assert (row.label, row.is_confirmed, row.is_randomly_sampled) == ("=gull", True, False)
    assert (table.classes, table.unsupported_files) == (("=gull",), [])


def test_store_overrides_directory_labels_and_is_reported(tmp_path, capsys):
    write_images(tmp_path, {"": 1})
    write_image(tmp_path / "unsorted/new.png")
    store_labels(tmp_path, {"gull/0.png": "wren", "unsorted/new.png": "auk"})
    table = read_image_table(tmp_path)
    assert [row.label for row in table.rows] == ["auk", "finch", "wren", "wren"]
    assert table.classes == ("auk", "finch", "wren")
    assert run_dakb("data", "check", tmp_path) == 0
    assert "2 label(s) from dakb_labels.csv, of which 1 replace" in capsys.readouterr().out


@pytest.mark.parametrize("data_root", ["", "own.csv", "dakb_labels.csv"])
def test_store_overrides_table_labels_and_keeps_groups(pool, data_root):
    (pool / "own.csv").write_text("path,label,group\n0.png,gull,a\n1.png,wren,b\n2.png,,b\n")
    store_labels(pool, {"0.png": "auk", "2.png": "wren"})
    assert read_labels(pool / data_root) == {"0.png": "auk", "1.png": "wren", "2.png": "wren"}
    assert [row.group for row in read_image_table(pool / data_root).rows] == ["a", "b", "b", ""]


def test_label_column_none_ignores_directory_labels(tmp_path):
    write_images(tmp_path, {"": 2}, ("north", "south"))
    store_labels(tmp_path, {"north/0.png": "gull", "south/1.png": "wren"})
    assert read_labels(tmp_path, "none") == {"0.png": "gull", "1.png": "wren"}


def test_declared_classes_without_labels_are_rejected(pool):
    AnnotationStore(pool).update_records([], [AnnotationRecord("", "gull")])
    with pytest.raises(UserError, match="has a label yet"):
        read_image_table(pool)


def test_special_characters_in_labels_round_trip(pool):
    labels = dict(zip(["0.png", "1.png", "2.png", "3.png"], [*HOSTILE_CLASSES, "'=a"], strict=True))
    store_labels(pool, labels)
    assert read_labels(pool) == labels


def test_record_matches_image_by_content_not_by_name(pool, tmp_path):
    store_labels(pool, {"0.png": "gull", "1.png": "wren", "2.png": "auk"})
    (pool / "0.png").rename(pool / "moved.png")
    (pool / "3.png").rename(pool / "0.png")
    add_png_comment(pool / "1.png")
    (pool / "2.png").unlink()
    moved_root = shutil.move(pool, tmp_path / "moved_root")
    assert read_labels(moved_root) == {"moved.png": "gull", "1.png": "wren"}
    assert "1 more there match no image" in read_image_table(moved_root).layout


def test_unannotated_files_are_not_read_when_annotated_file_is_missing(pool, monkeypatch):
    store_labels(pool, {"0.png": "gull", "1.png": "wren"})
    (pool / "1.png").unlink()
    opened = []
    read_bytes = Path.read_bytes
    monkeypatch.setattr(
        Path, "read_bytes", lambda path: opened.append(path.name) or read_bytes(path)
    )
    read_image_table(pool)
    assert opened == ["0.png"]


def test_malformed_store_is_rejected_and_unchanged(pool):
    store_labels(pool, {"0.png": "gull"})
    path = pool / "dakb_labels.csv"
    damaged = path.read_bytes().replace(b",no,", b",perhaps,")
    path.write_bytes(damaged)
    for action in (lambda: read_image_table(pool), lambda: store_labels(pool, {"1.png": "wren"})):
        with pytest.raises(UserError, match="line 2"):
            action()
    assert path.read_bytes() == damaged


def test_reviewed_predictions_are_imported(pool, tmp_path, capsys):
    store_labels(pool, {"0.png": "Gull", "3.png": "auk"})
    reviewed = tmp_path / "out" / "predictions.csv"
    reviewed.parent.mkdir()
    lines = ["pool/0.png,a,0.9,wren", "pool/1.png,a,0.9,gull", "pool/2.png,a,0.9,"]
    reviewed.write_text("\n".join(["path,class_1,probability_1,label", *lines]))
    assert run_dakb("label", pool, "--take", reviewed) == 0
    assert "0.png was Gull, and is now wren" in capsys.readouterr().out
    stored = {
        record.path: (record.label, record.is_confirmed, record.is_randomly_sampled)
        for record in AnnotationStore(pool).read()
    }
    assert stored["0.png"] == ("wren", True, True)
    assert stored["1.png"] == ("Gull", False, False)
    assert stored.keys() == {"0.png", "1.png", "3.png"}


@pytest.mark.parametrize(
    "text",
    ["path,class_1,probability_1\n0.png,a,0.9", "path,label\n0.png,gull\n1.png,auk\n9.png,wren"],
)
def test_failed_import_changes_nothing(pool, tmp_path, text):
    (tmp_path / "reviewed.csv").write_text(text)
    before = read_files(pool)
    assert run_dakb("label", pool, "--take", tmp_path / "reviewed.csv") == 1
    assert read_files(pool) == before
