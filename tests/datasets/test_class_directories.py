"""Class-directory layouts, read through the layout detection that the commands use."""

import unicodedata
from pathlib import Path

import pytest
from helpers import write_image, write_images
from hypothesis import given, settings
from hypothesis import strategies as st

from dakb_mm.datasets.cars import read_cars
from dakb_mm.datasets.custom.own_images import read_image_table
from dakb_mm.datasets.file_tree import find_images, list_images
from dakb_mm.datasets.summary import describe_table
from dakb_mm.utils.errors import UserError
from dakb_mm.utils.files import OutputManifest

BIRDS = ("gull", "wren")


def touch_files(root, names):
    """The readers open no image, so empty files suffice."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def read_labels(root, label_column=None):
    rows = read_image_table(root, label_column).rows
    labels = {row.name: row.label and (row.label, row.split) for row in rows}
    return {Path(path).relative_to(root).as_posix(): value for path, value in labels.items()}


def create_layout(root, classes=BIRDS, **patterns):
    """Create two images per pattern and class. A pattern with no class is unlabelled."""
    expected = {
        f"{pattern.format(name)}/{index}.jpg": (name, split) if "{" in pattern else None
        for split, pattern in patterns.items()
        for name in classes
        for index in range(2)
    }
    touch_files(root, expected)
    return expected


@pytest.mark.parametrize(
    "patterns",
    [
        {
            "train": "seg_train/seg_train/{}",
            "test": "seg_test/seg_test/{}",
            "x": "seg_pred/seg_pred",
        },
        {"train": "Training Set/{}", "val": "Validation Set/{}", "test": "Test Set/{}"},
        {"train": "TrainImages/{}", "test": "TESTIMAGES/{}"},
        {"train": "train2017/{}", "val": "val2017/{}", "x": "test2017"},
        {"train": "cars_train/{}", "test": "cars_test/{}"},
        {"train": "birdtrain/{}", "val": "birdval/{}"},
        {"train": "zip/zip/train/images/{}", "test": "zip/zip/test/images/{}"},
        {"train": "train/train/{}", "val": "valid/valid/{}", "x": "test/test"},
        {"train": "train/train/{}", "test": "test/{}"},
        {"train": "Train/birds/{}", "test": "Test/birds/{}"},
        {"train": "test/train/{}", "val": "test/val/{}"},
        {"train": "trainval/{}", "test": "test/{}"},
        {"train": "train/{}", "val": "dev/{}", "x": "test/unknown"},
        {"train": "train/{}", "x": "test/batch1", "y": "test/batch2", "z": "predictions"},
        {"train": "train/{}", "x": "train/Unlabeled", "y": "unlabeled_images"},
        {"train": "train/{}", "test": "test/{}", "x": "test/test"},
        {"train": "{}", "x": "to_label", "y": "_to_review", "z": "Unsorted photos"},
        {"train": "train/{}", "x": "_to_review/gull", "y": "train/To be sorted"},
        {"train": "labeled/{}", "x": "unlabeled"},
        {"train": "{}", "x": "unlabelled"},
        {"train": "{}/train", "val": "{}/Validation", "test": "{}/test"},
        {"train": "{0}/{0}_train", "test": "{0}/{0}_test"},
        {"train": "{0}/{0}/Training Set", "test": "{0}/{0}/Test Set"},
        {"train": "{}", "test": "{}/test"},
        {"train": "test_data/{}"},
        {"test": "test/{}"},
    ],
    ids=lambda patterns: " ".join(patterns.values()),
)
def test_splits_are_detected_by_name_and_structure(tmp_path, patterns):
    expected = create_layout(tmp_path, **patterns)
    assert read_labels(tmp_path) == expected


@pytest.mark.parametrize(
    "classes",
    [
        ("train", "freight train", "test tube"),
        ("bus", "train"),
        ("freight train", "test tube"),
        ("bus", "car", "test", "train"),
        ("contest", "dev", "oval", "pred", "testis", "unknown"),
    ],
)
@pytest.mark.parametrize(
    "patterns",
    [
        {"train": "{}"},
        {"train": "train/{}", "test": "test/{}"},
        {"train": "x_train/x_train/{}", "val": "x_val/x_val/{}"},
        {"train": "{}/train", "test": "{}/test"},
    ],
    ids=lambda patterns: patterns["train"],
)
def test_classes_named_like_splits_remain_classes(tmp_path, classes, patterns):
    expected = create_layout(tmp_path, classes, **patterns)
    assert read_labels(tmp_path) == expected


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.sampled_from(["", "seg", "Birds 2", "v1.2"]),
    st.sampled_from(["", "_", "-", " ", "."]),
    st.sampled_from(["", "set", "Images", "256px"]),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.sampled_from(["{0}/{{}}", "{0}/{0}/{{}}", "{{}}/{0}"]),
)
def test_split_names_are_detected_with_any_affix_and_case(
    tmp_path_factory, prefix, separator, suffix, case, template
):
    root = tmp_path_factory.mktemp("photos")
    names = {
        split: separator.join(filter(None, [prefix, case(split), suffix]))
        for split in ("train", "test")
    }
    expected = create_layout(
        root, **{split: template.format(name) for split, name in names.items()}
    )
    assert read_labels(root) == expected


@pytest.mark.parametrize("inner", [("2023", "2024"), ("day 1", "day 2"), ("images",)])
def test_storage_subdirectories_belong_to_their_class(tmp_path, inner):
    classes = ("freight train", "test tube", "wren")
    expected = {}
    for name in inner:
        expected |= create_layout(tmp_path, classes, train="{}/" + name)
    assert read_labels(tmp_path) == expected


@pytest.mark.parametrize("prefix", ["", "train/"])
def test_siblings_with_equal_subdirectories_require_label_column(tmp_path, prefix):
    inner = create_layout(tmp_path, train=prefix + "east/{}") | create_layout(
        tmp_path, train=prefix + "west/{}"
    )
    with pytest.raises(UserError, match=r"'east'.*--label-column outer.*'gull'.*column inner"):
        read_labels(tmp_path)
    assert read_labels(tmp_path, "inner") == inner
    assert read_image_table(tmp_path, "outer").classes == ("east", "west")


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("train_images test_images", "no class directories"),
        ("train/train test/test", "no class directories"),
        ("images", "no class directories"),
        ("images masks", "images names no class"),
        ("bird_train/gull bird_train/wren quick_test", "if the outer directories are splits"),
        ("gull wren again/gull again/wren", "holds the classes that lie beside it"),
        ("gull wren test", "either a class or a split"),
        ("train/gull train/wren extra", "neither a split nor a class"),
        ("train/gull train/wren test/gulls test/wrens", "none of the training classes"),
        ("a/train/gull a/train/wren a/test/gull samples", "a whole dataset"),
        (
            "train/gull train/wren test/gull c/train/gull c/train/wren c/test/gull",
            "neither a split",
        ),
        ("train/gull train/wren train_masks/gull test/gull", "neither a split"),
    ],
)
def test_ambiguous_directories_raise_specific_error(tmp_path, directories, message):
    touch_files(tmp_path, [f"{directory}/0.jpg" for directory in directories.split()])
    with pytest.raises(UserError, match=message):
        read_labels(tmp_path)


def test_outer_makes_test_a_class_and_unknown_label_column_is_rejected(tmp_path):
    create_layout(tmp_path, train="{}")
    with pytest.raises(UserError, match="drop --label-column"):
        read_labels(tmp_path, "species")
    touch_files(tmp_path, ["test/0.jpg"])
    assert read_image_table(tmp_path, "outer").classes == ("gull", "test", "wren")


@pytest.mark.parametrize("extra", [[], ["cars_annos.mat"]])
def test_cars_without_the_devkit_names_the_missing_files(tmp_path, extra):
    touch_files(
        tmp_path, ["cars_train/cars_train/00001.jpg", "cars_test/cars_test/00001.jpg", *extra]
    )
    for reader in (read_image_table, read_cars):
        with pytest.raises(UserError, match=r"missing cars_train_annos.mat, cars_test_annos_with"):
            reader(tmp_path)


def test_package_outputs_are_ignored(tmp_path):
    expected = create_layout(tmp_path, train="{}")
    touch_files(tmp_path, ["gull/chart.png", "why/explanations.html", "why/0-0123abcd.png"])
    touch_files(tmp_path, ["runs/a/.dakb_run.json", "runs/a/plot.png"])
    touch_files(tmp_path, ["old/config.py", "old/last_checkpoint", "old/plot.png"])
    OutputManifest("compare").record(tmp_path / "gull/chart.png")
    (tmp_path / "out.csv").write_text("path,class_1,probability_1,error\ngull/0.jpg,wren,0.9,\n")
    assert read_labels(tmp_path) == expected
    assert list_images([str(tmp_path)]) == sorted(str(tmp_path / name) for name in expected)
    assert list_images([str(tmp_path / "old")]) == [str(tmp_path / "old/plot.png")]
    with pytest.raises(UserError, match="predictions, not labels"):
        read_labels(tmp_path / "out.csv")


def test_symlink_cycle_and_excluded_directory_are_skipped(tmp_path):
    touch_files(tmp_path, ["a/0.jpg", "out/1.jpg"])
    (tmp_path / "a/back").symlink_to(tmp_path)
    assert list_images([str(tmp_path)], str(tmp_path / "out")) == [str(tmp_path / "a/0.jpg")]


def test_the_summary_says_how_the_data_was_read_labels(tmp_path):
    create_layout(tmp_path, ("gull", "wr\x1ben"), train="a_train/{}", val="a_val/{}", x="a_test")
    first, location, *counts, last = describe_table(read_image_table(tmp_path))
    assert "a_test/ is unlabelled, a_train/ is train, a_val/ is val" in first
    assert location == f"The images are in {tmp_path}."
    assert list(map(str.split, counts[:3])) == [
        ["train", "val", "class"],
        ["2", "2", "gull"],
        ["2", "2", "wr\x1ben"],
    ]
    assert last.startswith("2 image(s) are unlabelled") and "a_test/0.jpg" in last


def test_system_files_and_empty_directories_are_ignored(tmp_path):
    root = write_images(tmp_path / "photos", {"train": 2, "val": 1})
    clean = read_labels(root)
    for name in (
        "__MACOSX/train/gull/._0.png",
        "train/.ipynb_checkpoints/0.png",
        "train/gull/.ipynb_checkpoints/0-checkpoint.png",
        "train/gull/._0.png",
    ):
        write_image(root / name)
    for name in (".DS_Store", "train/gull/.DS_Store", "train/gull/Thumbs.db", "notes.txt"):
        (root / name).touch()
    for name in ("train/New folder", "empty"):
        (root / name).mkdir()
    assert read_labels(root) == clean
    assert read_labels(tmp_path) == {f"photos/{name}": value for name, value in clean.items()}


def test_unicode_and_mixed_case_names_are_normalized(tmp_path):
    decomposed = unicodedata.normalize("NFD", "mésange")
    for name in ("Train/mésange/IMG 1.JPG", "Train/海鸥/照片.jpeg", f"valid/{decomposed}/a.PNG"):
        write_image(tmp_path / name)
    table = read_image_table(tmp_path)
    assert table.classes == ("mésange", "海鸥")
    assert {split: [row.label for row in rows] for split, rows in table.splits.items()} == {
        "train": ["mésange", "海鸥"],
        "val": ["mésange"],
    }


def test_nested_classes_require_label_column_and_inner_selects_deepest(tmp_path):
    directories = [
        "fruit/apple/gala",
        "fruit/apple/fuji",
        "fruit/kiwi/day 1",
        "milk/oat",
        "milk/soy",
    ]
    touch_files(
        tmp_path,
        [f"{split}/{directory}/0.jpg" for directory in directories for split in ("train", "test")],
    )
    with pytest.raises(UserError, match=r"'fruit', 'milk'.*outer.*'fuji', 'gala'.*inner"):
        read_labels(tmp_path)
    assert read_image_table(tmp_path, "outer").classes == ("fruit", "milk")
    assert read_image_table(tmp_path, "inner").classes == ("fuji", "gala", "kiwi", "oat", "soy")


def test_skipped_files_are_counted_and_imageless_directory_is_named(tmp_path):
    touch_files(
        tmp_path, ["gull/1.jpg", "gull/1.DNG", "tern/2.jpg", "wren/3.dng", "wren/4.dng", "a.xlsx"]
    )
    expected = [
        "Skipped 4 other file(s): 3 .dng (2 with no image of the same name), 1 .xlsx.",
        f"Skipped 1 directory(s) with no readable image: {tmp_path / 'wren'}",
    ]
    assert describe_table(read_image_table(tmp_path))[-2:] == expected
    assert find_images([str(tmp_path)])[1] == expected
    with pytest.raises(UserError, match=r"no images in .* 2 \.dng"):
        find_images([str(tmp_path / "wren")])


def test_archive_and_labels_in_file_names_raise_actionable_errors(tmp_path):
    touch_files(tmp_path, ["photos.zip", "gull_1.jpg", "wren_1.jpg"])
    with pytest.raises(UserError, match="unpack it"):
        read_labels(tmp_path / "photos.zip")
    with pytest.raises(UserError, match=r"table of path and label.*not read from file names"):
        read_labels(tmp_path)


def test_class_directory_as_root_suggests_parent(image_root):
    with pytest.raises(UserError, match=f"try {image_root / 'train'}"):
        read_image_table(image_root / "train" / "gull")
