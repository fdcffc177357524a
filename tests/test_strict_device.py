"""No command mixes devices or needs float64 on an accelerator. CPU tests cannot show that."""

import pytest
import strict_device
from helpers import REPOSITORY, run_python


@pytest.mark.skipif(not strict_device.IS_SUPPORTED, reason="this torch has no Python backends")
def test_every_command_runs_on_an_emulated_device(tmp_path):
    result = run_python(REPOSITORY / "tests/on_strict_device.py", cwd=tmp_path)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    (table,) = tmp_path.glob("gpu/*/results.md")
    for row in ("(target at most 1.10: ", "(target at least 2.5: ", "| test it | Accuracy (%)"):
        assert row in table.read_text(encoding="utf-8")
    assert "| export to ONNX | onnxruntime gives" in table.read_text(encoding="utf-8")
