"""The files that commit 811ed76 stored; see fixtures/write_format_3.py.

These tests use only documented interfaces, so that they hold across changes of internal names.
"""

import csv
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from dakb_cli import main
from dakb_mm import PhotoClassifier, Predictor

ARCHIVE = zipfile.ZipFile(Path(__file__).parents[1] / "fixtures/format_3.zip")
EXPECTED = json.loads(ARCHIVE.read("outputs.json"))
TOLERANCE = 1e-3
# The keys of the altered-copy score. The fixtures hold them, but no writer has to.
OPTIONAL_KEYS = {"altered_copies", "copy_gap", "gallery.copy_gap"}
# That commit stored this interval only when it trained without a runner. Now every run stores it.
ADDED_INTERVAL_PATH = "/metadata/scores/{index}/intervals/accuracy/mean_per_class"
# An optional argument that TimmFeatures did not have at that commit.
ADDED_ARGUMENT_PATH = re.compile(r".*/model(/branches/\w+)?/backbone/init_cfg")
# An optional constructor argument that was added after that commit.
ADDED_ARGUMENT_PATHS = {"/metadata/model/pretrained"}


@pytest.fixture(autouse=True)
def _extract_archive(tmp_path, monkeypatch):
    ARCHIVE.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def run_cli(*arguments):
    assert main(list(arguments)) == 0


def assert_predictions(source, expected):
    rows = Predictor(source, precision="full").predict("queries")
    for row, probabilities in zip(rows, expected["probabilities"], strict=True):
        assert row.top == pytest.approx(probabilities, abs=TOLERANCE)
    assert [row.unfamiliar for row in rows] == expected["is_unfamiliar"]


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def load_last_checkpoint(work_dir):
    return torch.load(max(Path(work_dir).glob("epoch_*.pth")), weights_only=True)


def get_key_paths(value, prefix=""):
    """Return the path of each nested key and list index, with each tensor's dtype and shape."""
    if isinstance(value, torch.Tensor):
        return {f"{prefix}: {value.dtype} {tuple(value.shape)}"}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if value is None and ADDED_ARGUMENT_PATH.fullmatch(prefix):
        return set()
    paths = {prefix}
    if isinstance(value, dict):
        for key in value.keys() - OPTIONAL_KEYS:
            paths |= get_key_paths(value[key], f"{prefix}/{key}")
    return paths


def get_checkpoint_key_paths(checkpoint):
    """The other entries of a checkpoint belong to mmengine."""
    metadata = checkpoint["meta"]["dakb_mm"]
    return get_key_paths({"metadata": metadata, "state_dict": checkpoint["state_dict"]})


def get_directory_key_paths(directory):
    files = {name: read_json(Path(directory, name)) for name in ("config.json", "photos.json")}
    for path in Path(directory).glob("*.safetensors"):
        # The name of a backbone file ends in a hash.
        files[path.stem.partition("_")[0]] = safetensors.torch.load_file(path)
    return get_key_paths(files)


@pytest.mark.parametrize("source", EXPECTED["predictions"])
def test_model_and_its_export_reproduce_predictions(source):
    assert_predictions(source, EXPECTED["predictions"][source])
    run_cli("export", source, "--out", "actual/", "--full-precision")
    assert_predictions("actual", EXPECTED["predictions"][source])


@pytest.mark.parametrize("source", EXPECTED["diagnostics"])
def test_estimator_reproduces_predictions_and_diagnostics(source):
    expected = EXPECTED["diagnostics"][source]
    model = PhotoClassifier.load(source, precision="full")
    assert model.classes_.tolist() == expected["classes"]
    probabilities = model.predict_proba("queries")
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=TOLERANCE)
    assert model.is_unfamiliar("queries").tolist() == expected["is_unfamiliar"]
    assert list(model.expected_accuracy_) == pytest.approx(expected["expected_accuracy"], abs=1e-5)
    for label, metrics in zip(expected["classes"], expected["class_metrics"], strict=True):
        actual = np.hstack(tuple(model.class_figures_[label]))
        np.testing.assert_allclose(actual, np.hstack(metrics), atol=1e-5)
    label_errors = [
        [row.source and list(Path(row.source).parts[-3:]), row.given, row.suggested]
        for row in model.label_suspects_
    ]
    assert label_errors == expected["label_errors"]


@pytest.mark.parametrize("source", EXPECTED["diagnostics"])
def test_selective_prediction_reproduces_decisions(source):
    predictor = Predictor(source, precision="full")
    for precision, expected in EXPECTED["diagnostics"][source]["decisions"].items():
        rows = predictor.predict("images", accept=float(precision))
        assert [row.decision for row in rows] == expected


@pytest.mark.parametrize("arguments", EXPECTED["test_scores"])
def test_cli_reproduces_test_scores(arguments, capsys):
    run_cli("test", *arguments.split(), "--full-precision")
    printed_numbers = set(map(float, re.findall(r"\d+(?:\.\d+)?", capsys.readouterr().out)))
    assert set(EXPECTED["test_scores"][arguments]) <= printed_numbers


@pytest.mark.parametrize("work_dir", EXPECTED["resumed"])
def test_resumed_run_reproduces_weights_and_stored_keys(work_dir):
    run_cli("train", f"{work_dir}/config.py", "--resume")
    assert_predictions(work_dir, EXPECTED["resumed"][work_dir])
    actual = load_last_checkpoint(work_dir)
    expected = load_last_checkpoint(f"resumed/{work_dir}")
    torch.testing.assert_close(actual["state_dict"], expected["state_dict"], atol=5e-3, rtol=1e-3)
    assert actual.keys() == expected.keys()
    assert actual["meta"].keys() == expected["meta"].keys()
    assert actual["meta"]["dakb_mm"]["format"] == 3
    expected_paths = get_checkpoint_key_paths(expected)
    for index in range(len(expected["meta"]["dakb_mm"]["scores"])):
        expected_paths |= get_key_paths(["low", "high"], ADDED_INTERVAL_PATH.format(index=index))
    assert get_checkpoint_key_paths(actual) - ADDED_ARGUMENT_PATHS == expected_paths


def test_resuming_finished_run_keeps_predictions_and_holdout():
    expected = read_json("finished/split.json")
    run_cli("train", "finished/config.py", "--resume")
    assert_predictions("finished", EXPECTED["predictions"]["finished"])
    actual = read_json("finished/split.json")
    assert (actual["train"], actual["val"]) == (expected["train"], expected["val"])


@pytest.mark.parametrize(
    ("source", "expected_directory"),
    [("closed_form", "exported"), ("exported", "exported"), ("finished", "finished_exported")],
)
def test_export_writes_same_keys(source, expected_directory):
    run_cli("export", source, "--out", "actual/", "--full-precision")
    assert get_directory_key_paths("actual") == get_directory_key_paths(expected_directory)
    assert read_json("actual/photos.json") == read_json(f"{expected_directory}/photos.json")
    assert read_json("actual/config.json")["format"] == 2


def test_estimator_saves_same_keys():
    PhotoClassifier.load("saved", precision="full").save("actual")
    assert get_directory_key_paths("actual") == get_directory_key_paths("saved")
    assert_predictions("actual", EXPECTED["predictions"]["saved"])


def test_closed_form_fit_writes_same_keys_and_image_records():
    # previous_run has use_names=False, so its config needs no text tower.
    expected_directory = Path("closed_form/previous_run")
    run_cli("train", str(expected_directory / "config.py"), "--work-dir", "actual")
    (backbone_file,) = Path("closed_form").glob("backbone_*.safetensors")
    backbone_file.rename(expected_directory / backbone_file.name)
    assert get_directory_key_paths("actual") == get_directory_key_paths(expected_directory)
    actual = read_json("actual/photos.json")
    expected = read_json(expected_directory / "photos.json")
    for role in ("trained", "validated"):
        # A row holds the file, label, group and identity. An identity starts with the file digest.
        assert [[*row[:3], row[3][0]] for row in actual[role]] == [
            [*row[:3], row[3][0]] for row in expected[role]
        ]
    for name in ("label_suspects.csv", "class_accuracy.csv"):
        assert read_csv(Path("actual", name))[0] == read_csv(expected_directory / name)[0]


def test_export_keeps_digests_of_inherited_images():
    run_cli("export", "warm_started", "--out", "actual/", "--full-precision")
    actual = read_json("actual/photos.json")
    expected = load_last_checkpoint("warm_started")["meta"]["dakb_mm"]["photos"]
    assert len(actual["inherited"]) == 72
    expected_digests = [row[3][0] for row in expected["inherited"]]
    assert [row[3][0] for row in actual["inherited"]] == expected_digests


def test_training_reads_every_type_of_annotation_row():
    options = ("--data-root", "annotated", "--no-names", "--class-prior", "equal")
    options += ("--cfg-options", "model.head.num_classes=None")
    run_cli("train", "closed_form/config.py", "--work-dir", "actual", *options)
    rows = read_json("actual/photos.json")["trained"]
    tensors = safetensors.torch.load_file("actual/trust.safetensors")
    flags = zip(tensors["is_confirmed"].tolist(), tensors["is_typical"].tolist(), strict=True)
    actual = {row[0]: [row[1], *flag] for row, flag in zip(rows, flags, strict=True)}
    assert actual == EXPECTED["annotated_labels"]


def test_rewritten_annotation_table_keeps_every_row():
    expected = read_csv("annotated/dakb_labels.csv")
    Path("reviewed.csv").write_text("path,label\nannotated/wren/0.png,gull\n")
    run_cli("label", "annotated", "--take", "reviewed.csv")
    *actual, new_row = read_csv("annotated/dakb_labels.csv")
    assert actual == expected
    assert new_row[:4] == ["wren/0.png", "gull", "yes", "yes"]
    assert all(re.fullmatch(r"sha256:[0-9a-f]{16}", digest) for digest in new_row[4:6])
    assert int(new_row[6]) == Path("annotated/wren/0.png").stat().st_size
