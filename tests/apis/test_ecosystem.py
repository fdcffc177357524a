"""Our modules and configs, used through MMPretrain's own scripts and configs."""

import re
from pathlib import Path

import mmpretrain
import pytest
from helpers import CLASSES, NO_WORKERS, REPOSITORY, build_tiny_config, run_dakb, run_python
from mmengine.config import Config
from mmengine.runner import Runner

from dakb_mm import Predictor
from dakb_mm.apis import load_config, train
from dakb_mm.apis.testing import build_stored_dataset
from dakb_mm.datasets.base import get_image_records
from dakb_mm.engine import FineGrainedRunner

TOOLS = Path(mmpretrain.__file__).parent / ".mim" / "tools"

# This has our neck and head, and none of the classes that select our runner.
USER_CONFIG = """
_base_ = ["mmpretrain::resnet/resnet18_8xb32_in1k.py"]
custom_imports = dict(imports=["dakb_mm"])
model = dict(
    backbone=dict(stem_channels=8, base_channels=8),
    neck=dict(_delete_=True, type="DualAttention", in_channels=64),
    head=dict(
        _delete_=True, type="KernelBilinearHead", num_classes=3, in_channels=64, reduced_channels=8
    ),
)
pipeline = [dict(type="LoadImageFromFile"), dict(type="Resize", scale=64), dict(type="PackInputs")]
data = dict(_delete_=True, type={dataset_type!r}, data_root={root!r}, pipeline=pipeline)
train_dataloader = dict(batch_size=4, num_workers=1, dataset={train_dataset})
val_dataloader = dict(num_workers=1, dataset={val_dataset})
test_dataloader = dict(num_workers=1, dataset={test_dataset})
val_evaluator = test_evaluator = dict(topk=(1,))
train_cfg = dict(max_epochs=1)
"""


def write_user_config(path, dataset_type, root):
    datasets = {
        f"{split}_dataset": f"dict(data, split={split!r})"
        if dataset_type == "OwnImages"
        else "data"
        for split in ("train", "val", "test")
    }
    path.write_text(USER_CONFIG.format(dataset_type=dataset_type, root=str(root), **datasets))
    return path


def run_upstream_script(name, *arguments, cwd):
    """Run one of MMPretrain's scripts in a new process, and return its output."""
    process = run_python(TOOLS / name, *arguments, cwd=cwd)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_upstream_scripts_run_a_config_that_names_our_runner(image_root, tmp_path):
    cfg = build_tiny_config(image_root, "run", {"model.head.num_classes": 3})
    assert cfg.runner_type == "mmpretrain.FineGrainedRunner"
    cfg.dump(tmp_path / "mine.py")
    assert "Stage 2, epochs 3 to 4" in run_upstream_script("train.py", "mine.py", cwd=tmp_path)
    output = run_upstream_script("test.py", "mine.py", "run/epoch_4.pth", cwd=tmp_path)
    assert "accuracy/top1" in output


def test_upstream_scripts_select_our_runner_for_our_dataset(image_root, tmp_path):
    path = write_user_config(tmp_path / "mine.py", "OwnImages", image_root)
    # Only our runner counts the classes, and only it finds the model in a work dir.
    arguments = ["--cfg-options", "model.head.num_classes=None"]
    assert "runner_type" not in Config.fromfile(path)
    run_upstream_script("train.py", "mine.py", *arguments, cwd=tmp_path)
    record = Predictor(tmp_path / "work_dirs/mine").record
    assert record.state.is_finished
    assert record.metadata.classes == CLASSES
    output = run_upstream_script("test.py", "mine.py", "work_dirs/mine", *arguments, cwd=tmp_path)
    assert "accuracy/top1" in output


def test_our_hook_selects_our_runner(image_root, tmp_path):
    path = write_user_config(tmp_path / "mine.py", "CustomDataset", image_root / "train")
    cfg = Config.fromfile(path)
    cfg.work_dir = str(tmp_path / "run")
    cfg.default_hooks.checkpoint.type = "SafeCheckpointHook"
    assert isinstance(Runner.from_cfg(cfg), FineGrainedRunner)


def test_upstream_runner_trains_our_neck_and_head_and_records_their_defaults(image_root, tmp_path):
    write_user_config(tmp_path / "mine.py", "CustomDataset", image_root / "train")
    run_upstream_script("train.py", "mine.py", cwd=tmp_path)
    predictor = Predictor(tmp_path / "work_dirs/mine/epoch_1.pth")
    assert predictor.network.neck.spatial_conv.weight.any()
    assert predictor.network.head.reduction.is_fitted
    assert predictor.record.metadata.model_config["head"]["standardize"] is True


def read_manual_configs():
    page = (REPOSITORY / "docs/plugging_in.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    return [block for block in blocks if "_base_" in block]


SHORT_SCHEDULE = {"train_cfg.max_epochs": 1, "param_scheduler": None, **NO_WORKERS}
SMALL_CONVNEXT = {"depths": [1] * 4, "channels": [8, 8, 8, 768]}
SMALL_DEIT = {"embed_dims": 192, "num_layers": 1, "num_heads": 1, "feedforward_channels": 8}


@pytest.mark.parametrize(
    ("index", "backbone_options"),
    [
        (0, {"model.backbone.pretrained": False}),
        (1, {"model.backbone.arch": {"_delete_": True, **SMALL_CONVNEXT}}),
        (2, {"model.backbone.arch": {"_delete_": True, **SMALL_DEIT}}),
    ],
    ids=["ResNet", "ConvNeXt", "DeiT"],
)
def test_manual_configs_train(index, backbone_options, image_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(read_manual_configs()[index])
    Path("photos").symlink_to(image_root)
    options = {**SHORT_SCHEDULE, **backbone_options, "model.head.reduced_channels": 8}
    result = train(load_config("mine.py", image_size=32, options=options))
    assert [(score.split, score.image_count) for score in result.scores] == [
        ("val", 6),
        ("test", 9),
    ]
    assert "6 validation images are too few" in result.notes[-1]
    predictor = Predictor("work_dirs/mine")
    assert len(get_image_records(build_stored_dataset(predictor))) == 9
    assert predictor.predict(image_root / "test/wren/0.png")[0].label in CLASSES


def test_runner_from_cfg_counts_the_classes(image_root, tmp_path):
    cfg = build_tiny_config(image_root, tmp_path)
    assert Runner.from_cfg(cfg).model.head.num_classes == 3


def test_upstream_dataset_that_cannot_read_the_directory_is_reported(image_root, tmp_path, capsys):
    path = tmp_path / "mine.py"
    path.write_text('_base_ = ["mmpretrain::resnet/resnet18_8xb32_in1k.py"]')
    assert run_dakb("train", path, "--data-root", image_root, "--work-dir", tmp_path / "run") == 1
    assert "set type='OwnImages'" in capsys.readouterr().err


def test_shipped_config_is_a_base_from_any_directory(tmp_path):
    (tmp_path / "mine.py").write_text(read_manual_configs()[3])
    head = Config.fromfile(tmp_path / "mine.py").model.head
    assert (head.type, head.gamma) == ("KernelBilinearHead", -0.1)
