"""A work dir whose config has removed arguments and hooks; see fixtures/write_removed_names.py."""

import json
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import REPOSITORY, run_dakb

from dakb_mm import Predictor


@pytest.fixture(autouse=True)
def _extract_archive(tmp_path, monkeypatch):
    zipfile.ZipFile(REPOSITORY / "tests/fixtures/removed_names.zip").extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


# A new run uses a different random sequence from the release that wrote the fixture.
@pytest.mark.parametrize(
    ("flags", "tolerance"), [(["--resume"], 1e-3), ([], 0.03)], ids=["resumed", "retrained"]
)
def test_training_reproduces_logits(flags, tolerance):
    assert run_dakb("train", "run/config.py", *flags) == 0
    model = Predictor("run", precision="full")
    assert model.path.name == "epoch_3.pth"
    expected = torch.tensor(json.loads(Path("logits.json").read_text()))
    logits = model.compute_logits(sorted(Path("photos").glob("*/*")))
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)


def test_removed_argument_is_rejected_as_an_override(capsys):
    assert run_dakb("train", "run/config.py", "--cfg-options", "train_cfg.stage2_on_cpu=True") == 1
    assert "nothing reads the option train_cfg.stage2_on_cpu" in capsys.readouterr().err
