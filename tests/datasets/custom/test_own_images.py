import shutil
from collections import Counter
from pathlib import Path

from helpers import CLASSES, get_image_paths, write_images
from hypothesis import given
from hypothesis import strategies as st

from dakb_mm.datasets.base import get_image_records
from dakb_mm.datasets.builder import build_dataset
from dakb_mm.datasets.custom import OwnImages
from dakb_mm.images import SPLITS, ImageRecord, split_holdout, table


def test_class_missing_from_one_split_keeps_label_indices(tmp_path):
    write_images(tmp_path, {"train": 2, "val": 1, "test": 1})
    shutil.rmtree(tmp_path / "val" / "finch")
    shutil.rmtree(tmp_path / "train" / "gull")
    for split in ("train", "val", "test"):
        dataset = OwnImages(str(tmp_path), split)
        for row in map(dataset.get_data_info, range(len(dataset))):
            assert CLASSES[row["gt_label"]] == Path(row["img_path"]).parent.name


def test_training_excludes_duplicates_of_test_images(tmp_path):
    write_images(tmp_path, {"train": 2, "val": 1, "test": 1})
    shutil.copy(tmp_path / "test/gull/0.png", tmp_path / "train/gull/leak.png")
    dataset = OwnImages(str(tmp_path), "train")
    assert {Path(row.name).name for row in get_image_records(dataset)} == {"0.png", "1.png"}
    ((row, reason),) = dataset.left_out
    assert row.name.endswith("leak.png") and reason.endswith("test/gull/0.png in test")


def test_datasets_with_shared_tables_decode_each_file_once(tmp_path, monkeypatch):
    write_images(tmp_path, {"train": 5, "test": 1})
    seen = []
    inspect = table.inspect_source
    tables = {}
    monkeypatch.setattr(table, "inspect_source", lambda path: seen.append(path) or inspect(path))
    config = {"type": "OwnImages", "data_root": str(tmp_path)}
    datasets = [build_dataset({**config, "split": split}, tables=tables) for split in SPLITS]
    assert [sum(not row.problem for row in get_image_records(dataset)) for dataset in datasets] == [
        12,
        3,
        3,
    ]
    assert len(seen) == len(set(seen)) == 18


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.floats(0.05, 0.9), st.integers())
def test_holdout_is_stratified_and_seeded(counts, fraction, seed):
    samples = [
        ImageRecord(f"absent/{label}/{index}", label)
        for label, count in enumerate(counts)
        for index in range(count)
    ]
    training, held_out = split_holdout(samples, fraction, seed)
    assert Counter(training + held_out) == Counter(samples)
    assert set(split_holdout(samples[::-1], fraction, seed)[1]) == set(held_out)
    held_out_counts = Counter(sample.label for sample in held_out)
    for label, count in enumerate(counts):
        assert min(1, count - 1) <= held_out_counts[label] < count
        assert abs(held_out_counts[label] - fraction * count) <= 1


def test_holdout_keeps_duplicates_in_one_split(tmp_path):
    write_images(tmp_path, {"": 5})
    for path in list(tmp_path.glob("*/*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    splits = (get_image_paths(OwnImages(str(tmp_path), split)) for split in ("train", "val"))
    training, held_out = ({Path(path).read_bytes() for path in paths} for paths in splits)
    assert (len(training), len(held_out), training & held_out) == (12, 3, set())
