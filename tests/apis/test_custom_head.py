"""A pooling head from outside the package needs only one module and one config."""

import json

from helpers import TINY_FLAGS, run_dakb

from dakb_mm.apis import list_shipped_configs

HEAD = """
from mmpretrain.registry import MODELS
from dakb_mm.models import PoolingHead

@MODELS.register_module()
class PowerMeanHead(PoolingHead):
    def __init__(self, num_classes, in_channels, power=3.0, **kwargs):
        super().__init__(num_classes, in_channels, **kwargs)
        self.power = power
        self.add_classifier(self.pooled_channels)

    def pre_logits(self, feats):
        powers = self.map_to_pool(feats).abs().pow(self.power)
        pooled = powers.mean((2, 3)).add(1e-6).pow(1 / self.power)
        return pooled / pooled.norm(dim=1, keepdim=True)
"""
CONFIG = """
_base_ = {base!r}
custom_imports = dict(imports=["dakb_mm", "power_mean"])
model = dict(
    neck=None, head=dict(_delete_=True, type="PowerMeanHead", num_classes=None, standardize=False)
)
"""


def test_custom_head_trains_predicts_and_exports(image_root, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "power_mean.py").write_text(HEAD)
    (tmp_path / "mine.py").write_text(
        CONFIG.format(base=str(list_shipped_configs()["dakb_convnext_own"]))
    )
    arguments = ["mine.py", "--data-root", image_root, "--work-dir", "run", *TINY_FLAGS]
    arguments += ["train_cfg.stage1_epochs=12", "train_cfg.max_epochs=12"]
    assert run_dakb("train", *arguments) == 0

    arguments = ["--out", "predictions.json", "--import", "power_mean"]
    assert run_dakb("predict", "run", image_root / "test", *arguments) == 0
    rows = json.loads((tmp_path / "predictions.json").read_text())
    assert all(row["path"].split("/")[-2] == row["top"][0]["class"] for row in rows)
    assert run_dakb("export", "run", "--out", "model.onnx") == 0
    assert "top-1 on 3 of 3" in capsys.readouterr().out

    # A changed argument is detected, with no code for that in the head.
    arguments = ["--data-root", image_root, *TINY_FLAGS[:6], "model.head.power=2.0"]
    assert run_dakb("test", "mine.py", "run", *arguments) == 1
    assert "model.head.power was 3.0 and is now 2.0" in capsys.readouterr().err
