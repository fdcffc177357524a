import shutil

import numpy as np
import pytest
import scipy.io
from helpers import get_image_paths, write_images
from mmpretrain.datasets import CUB

from dakb_mm.datasets import CUB200, Aircraft100, Cars196
from dakb_mm.evaluation import MeanClassAccuracy
from dakb_mm.utils.errors import UserError


def list_samples(dataset):
    rows = map(dataset.get_data_info, range(len(dataset)))
    return [(row["img_path"], row["gt_label"]) for row in rows]


def count_samples(cls, root):
    return [len(cls(str(root), split)) for split in ("train", "test")]


@pytest.mark.parametrize("split", ["train", "test"])
def test_cub_samples_match_mmpretrain(real_data, split):
    root = str(real_data / "CUB_200_2011")
    assert list_samples(CUB200(root, split)) == list_samples(CUB(root, split))


def test_cub_holdout_partitions_training_images(real_data):
    root = str(real_data / "CUB_200_2011")
    training = set(get_image_paths(CUB200(root, "train", holdout=0.1)))
    held_out = set(get_image_paths(CUB200(root, "val", holdout=0.1)))
    assert not training & held_out
    assert training | held_out == set(get_image_paths(CUB200(root, "train")))
    assert len(held_out) == pytest.approx(0.1 * len(training | held_out), rel=0.05)


@pytest.mark.parametrize("data_root", [".", "fgvc-aircraft-2013b", "fgvc-aircraft-2013b/data"])
def test_aircraft_counts(real_data, data_root):
    assert count_samples(Aircraft100, real_data / data_root) == [6667, 3333]
    assert {label for _, label in list_samples(Aircraft100(str(real_data), "test"))} == set(
        range(100)
    )


@pytest.mark.parametrize(
    ("label_directory", "image_directory", "data_root"),
    [(".", "cars_test", "."), ("devkit", "cars_test/cars_test", "cars/devkit")],
)
def test_cars_devkit_layouts(real_data, tmp_path, label_directory, image_directory, data_root):
    root = tmp_path / "cars"
    source = real_data / "stanford_cars"
    for name in ("devkit", "cars_train", image_directory):
        (root / name).mkdir(parents=True)
    for path in source.glob("devkit/*.mat"):
        shutil.copyfile(path, root / "devkit" / path.name)
    name = "cars_test_annos_withlabels.mat"
    shutil.copyfile(source / name, root / label_directory / name)

    training = Cars196(str(tmp_path / data_root), "train")
    test = Cars196(str(tmp_path / data_root), "test", table=training.table)  # Parsing is slow.
    assert [len(training), len(test)] == [8144, 8041]
    table = scipy.io.loadmat(source / name, squeeze_me=True)["annotations"]
    expected = [(str(root / image_directory / row["fname"]), row["class"] - 1) for row in table]
    assert list_samples(Cars196(str(root), "test")) == expected


def test_cars_merged_annotation_layout(tmp_path):
    fields = [("relative_im_path", "O"), ("class", "O"), ("test", "O")]
    rows = [("car_ims/1.jpg", 1, 0), ("car_ims/2.jpg", 2, 1), ("car_ims/3.jpg", 2, 0)]
    names = np.array(["Audi A5", "Ram C/V"], dtype=object)
    content = {"annotations": np.array(rows, dtype=fields), "class_names": names}
    scipy.io.savemat(tmp_path / "cars_annos.mat", content, do_compression=True)
    dataset = Cars196(str(tmp_path), "train")
    assert dataset.CLASSES == ("Audi A5", "Ram C/V")
    assert list_samples(dataset) == [
        (f"{tmp_path}/car_ims/1.jpg", 0),
        (f"{tmp_path}/car_ims/3.jpg", 1),
    ]


def test_cars_class_directory_layout(tmp_path):
    write_images(tmp_path / "car_data" / "car_data", {"train": 2, "test": 1})
    assert count_samples(Cars196, tmp_path) == [6, 3]


def test_ambiguous_root_error_names_both_candidates(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "image_class_labels.txt").touch()
    with pytest.raises(UserError, match=r"new and .*old fit"):
        CUB200(str(tmp_path), "train")


def test_mean_class_accuracy_weighs_classes_equally():
    metric = MeanClassAccuracy()
    pairs = [(0, 0), (0, 0), (0, 0), (0, 1), (5, 0)]
    metric.process(
        None, [{"gt_label": label, "pred_label": prediction} for label, prediction in pairs]
    )
    assert metric.evaluate(5) == {"accuracy/mean_per_class": 37.5}
