import pytest
import torch

from dakb_mm import Predictor
from dakb_mm.checkpoints import read_checkpoint
from dakb_mm.utils.errors import UserError


@pytest.mark.parametrize(
    "text",
    [
        "model = dict(type=open(MARKER, 'w'))",
        "model = dict(type='os.mkdir', path=MARKER)",
        "model = dict(type='ImageClassifier', backbone=dict(type='os.mkdir', path=MARKER))",
        "model = dict(type='HuggingFaceClassifier', model_name=MARKER)",
    ],
)
def test_stored_config_that_would_run_code_is_rejected(dakb_run, tmp_path, text):
    checkpoint = read_checkpoint(dakb_run / "epoch_12.pth").content
    marker = tmp_path / "marker"
    del checkpoint["meta"]["dakb_mm"]
    checkpoint["meta"]["cfg"] = text.replace("MARKER", repr(str(marker)))
    torch.save(checkpoint, tmp_path / "model.pth")
    with pytest.raises(UserError, match=r"refused|could run code"):
        Predictor(tmp_path / "model.pth")
    assert not marker.exists()
