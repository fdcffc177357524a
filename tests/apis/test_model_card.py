from helpers import run_dakb

from dakb_mm import Predictor


def test_joined_model_exports_as_a_directory_with_no_local_path(joined_run, tmp_path):
    image = joined_run.parent / "images/gull/0.png"
    assert run_dakb("export", joined_run, "--out", tmp_path / "model") == 0
    assert Predictor(tmp_path / "model").predict(image) == Predictor(joined_run).predict(image)
    for path in (tmp_path / "model").iterdir():
        assert str(tmp_path.parent).encode() not in path.read_bytes()
