"""The files that commit c1598d2 stored; see fixtures/write_format_2.py."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
from helpers import REPOSITORY, run_dakb

from dakb_mm import PhotoClassifier, Predictor

ARCHIVE = zipfile.ZipFile(REPOSITORY / "tests/fixtures/format_2.zip")
EXPECTED = json.loads(ARCHIVE.read("outputs.json"))


@pytest.fixture(autouse=True)
def _extract_archive(tmp_path, monkeypatch):
    ARCHIVE.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def check_predictions(source, expected, tolerance=1e-4):
    """Compare the probabilities with ``expected``, and return the OOD flags."""
    rows = Predictor(source, precision="full").predict("new")
    for row, probabilities in zip(rows, expected["top"], strict=True):
        assert row.top == pytest.approx(probabilities, abs=tolerance)
    return [row.unfamiliar for row in rows]


@pytest.mark.parametrize("name", EXPECTED)
def test_model_and_its_export_reproduce_predictions(name):
    expected = EXPECTED[name]["stored"]
    assert check_predictions(name, expected) == expected["unfamiliar"]
    assert run_dakb("export", name, "--out", "exported/") == 0
    assert check_predictions("exported", expected) == expected["unfamiliar"]


# level_loss and drop_chance were removed, so the pyramid's last epochs differ slightly.
@pytest.mark.parametrize(("name", "tolerance"), [("in_stage_2", 2e-3), ("ap_cnn_in_stage_2", 0.1)])
def test_resumed_run_reproduces_predictions(name, tolerance):
    assert run_dakb("train", f"{name}/config.py", "--resume") == 0
    assert Predictor(name).record.state.completed_steps == 58
    check_predictions(name, EXPECTED[name]["resumed"], tolerance)


def test_closed_form_fit_reports_its_score_and_retrains_from_stored_config(capsys):
    assert run_dakb("train", "direct/config.py", "--resume") == 0
    assert "24 training photos, each left out" in capsys.readouterr().out
    assert run_dakb("train", "direct/config.py") == 0
    model = Predictor("direct")
    assert model.record.metadata.model_config["head"]["fit_reduction"]
    assert model.path.name == "model.safetensors"
    expected = EXPECTED["direct"]["stored"]
    expected_labels = [next(iter(probabilities)) for probabilities in expected["top"]]
    assert [row.label for row in model.predict("new")][1:] == expected_labels[1:]
    archive = next(Path("direct").glob("previous_*"))
    assert check_predictions(archive, expected) == expected["unfamiliar"]


def test_estimator_loads_model_directory():
    model = PhotoClassifier.load("folder", precision="full")
    expected_rows = EXPECTED["folder"]["stored"]["top"]
    for row, expected in zip(model.predict_proba("new"), expected_rows, strict=True):
        assert dict(zip(model.classes_, row, strict=True)) == pytest.approx(expected, abs=1e-4)


def test_directory_without_image_records_gives_no_held_out_estimate(capsys):
    assert run_dakb("test", "folder", "--data-root", "photos") == 0
    assert "not checked against the training photos" in capsys.readouterr().out
    assert run_dakb("report", "folder", "--data-root", "photos", "--out", "report.html") == 0
    assert "expect between" not in Path("report.html").read_text(encoding="utf-8")
    options = ("--work-dir", "next", "--cfg-options", "load_from=folder")
    assert run_dakb("train", "direct/config.py", *options) == 0
    assert Predictor("next").cross_validation.estimate_accuracy() is None
    assert "does not record its training images" in capsys.readouterr().out


def test_mismatched_cross_validation_file_is_rejected(capsys):
    shutil.copytree("folder", "mixed")
    config = json.loads(Path("mixed/config.json").read_text())
    config["scores"][0]["metrics"]["accuracy/top1"] = 50.0
    Path("mixed/config.json").write_text(json.dumps(config))
    assert run_dakb("info", "mixed") == 1
    assert "trust.safetensors is another model's" in capsys.readouterr().err
