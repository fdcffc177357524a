import csv
import importlib
import json
import shutil

import pytest
import torch
from helpers import TINY, find_changed_weights, read_weights, write_images
from mmpretrain.registry import MODELS
from PIL import Image

from dakb_cli import main
from dakb_mm.apis import list_shipped_configs, load_config, train
from dakb_mm.apis.config import apply_options
from dakb_mm.apps.compare import ComparisonSettings, load_studies, run_comparison, runs
from dakb_mm.apps.compare.plan import (
    ComparisonData,
    build_row_config,
    replace_datasets,
    require_buildable,
    resolve_data,
)
from dakb_mm.apps.compare.records import RecordHook, measure_model_cost
from dakb_mm.apps.compare.study import Study, StudyRow
from dakb_mm.images import ImageRecord
from dakb_mm.models import TimmFeatures
from dakb_mm.models.backbones.pretrained import skip_pretrained_weights
from dakb_mm.models.config import list_branches
from dakb_mm.utils.errors import UserError

HOSTILE_NAME = "=1+1 | <b>$x_$"
CONFIGS = list_shipped_configs()


def write_study(directory, rows, **options):
    path = directory / "study.py"
    path.write_text(f"image_size = 32\noptions = {TINY | options!r}\nrows = {rows!r}\n")
    return path


def build_config(data_root, directory, config="dakb_vgg16_cub", seed=0, **options):
    row = StudyRow("row", CONFIGS[config], TINY | options, 32)
    return build_row_config(
        row, resolve_data(data_root, None), seed, ComparisonSettings(), directory
    )


def test_command_writes_three_files_and_skips_finished_runs(
    image_root, tmp_path, monkeypatch, capsys
):
    rows = {
        "plain": dict(config="bcnn_vgg16_cub", paper=dict(cub=84.5)),
        HOSTILE_NAME: dict(config="dakb_vgg16_cub"),
    }
    command = ["compare", str(write_study(tmp_path, rows)), "--data-root", str(image_root)]
    command += ["--work-dir", str(tmp_path / "out"), "--seeds", "2"]
    assert main(command) == 0

    table = tmp_path / "out" / f"study_{image_root.name}_test.md"
    text = table.read_text(encoding="utf-8")
    assert "9 test images, 2 seeds" in text
    assert r"| =1+1 \| \<b\>\$x\_\$ |" in text
    with table.with_suffix(".csv").open(encoding="utf-8-sig") as file:
        plain, dakb = csv.DictReader(file)
    assert (plain["paper"], plain["gain"], dakb["name"]) == ("84.5", "", f"'{HOSTILE_NAME}")
    gain = float(dakb["top1"]) - float(plain["top1"])
    assert float(dakb["gain"]) == pytest.approx(gain, abs=1e-3)
    assert plain["gate_range"] == "" and float(dakb["gate_range"]) >= 0
    assert Image.open(table.with_suffix(".png")).width > 500
    assert len(list((tmp_path / "out" / "runs").iterdir())) == 4
    assert not (tmp_path / "out" / "shared_features").exists()

    monkeypatch.delattr(runs, "build_runner")
    assert main(command) == 0
    assert main([*command, "--rows", "plain"]) == 0
    assert table.read_text(encoding="utf-8") == text
    assert len(list(table.parent.glob("*.md"))) == 2


def test_interrupted_run_resumes(image_root, tmp_path, monkeypatch):
    uninterrupted, interrupted = (
        build_config(image_root, tmp_path / name) for name in ("uninterrupted", "interrupted")
    )
    expected = runs._load_or_train(uninterrupted, tmp_path / "features")
    epochs = []

    def interrupt_once(_hook, runner):
        epochs.append(runner.epoch)
        if epochs == [0, 1, 2, 3]:
            raise KeyboardInterrupt

    monkeypatch.setattr(RecordHook, "before_train_epoch", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        runs._load_or_train(interrupted, tmp_path / "features")
    assert runs._load_or_train(interrupted, tmp_path / "features").is_correct == expected.is_correct
    assert epochs == [0, 1, 2, 3, 3]
    assert not find_changed_weights(
        *(read_weights(f"{cfg.work_dir}/epoch_4.pth") for cfg in (uninterrupted, interrupted))
    )


def test_work_dir_depends_on_settings_seed_and_images(image_root, tmp_path):
    copy = shutil.copytree(image_root, tmp_path / "photos")
    first = build_config(copy, tmp_path).work_dir
    assert build_config(copy, tmp_path).work_dir == first
    others = [
        build_config(copy, tmp_path, seed=1),
        build_config(copy, tmp_path, **{"model.head.gamma": -1}),
    ]
    Image.new("RGB", (40, 40)).save(copy / "train" / "gull" / "0.png")
    assert len({first, *(cfg.work_dir for cfg in [*others, build_config(copy, tmp_path)])}) == 4


def test_work_dir_depends_on_module_source_code(image_root, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    code = "from dakb_mm.models import DualAttention\nclass MyNeck(DualAttention): ...\n"
    (tmp_path / "my_neck.py").write_text(code)
    MODELS.register_module(module=importlib.import_module("my_neck").MyNeck)
    first = build_config(image_root, tmp_path, **{"model.neck.type": "MyNeck"}).work_dir
    (tmp_path / "my_neck.py").write_text(code + "MyNeck.gain = lambda *_: 1\n")
    assert build_config(image_root, tmp_path, **{"model.neck.type": "MyNeck"}).work_dir != first


def test_renamed_image_counts_once(image_root, tmp_path):
    root = shutil.copytree(image_root, tmp_path / "photos")
    study = Study("s", [StudyRow("row", CONFIGS["bcnn_vgg16_cub"], TINY, 32)])
    run_comparison([study], [root], tmp_path, ComparisonSettings())
    for path in list(root.glob("test/*/*.png")):
        path.rename(path.with_stem(f"renamed {path.stem}"))
    (table,) = run_comparison(
        [study], [root], tmp_path, ComparisonSettings(seed_count=2)
    ).table_paths
    assert "9 test images, 2 seeds" in table.read_text()


@pytest.mark.parametrize("frozen", [True, False])
def test_shared_features_give_the_same_weights(image_root, tmp_path, monkeypatch, frozen):
    def record_forward(backbone, batch):
        batch_sizes.append(len(batch))
        return forward(backbone, batch)

    batch_sizes = []
    forward = TimmFeatures.forward
    monkeypatch.setattr(TimmFeatures, "forward", record_forward)
    options = {"model.backbone.frozen": frozen}
    study = Study("s", [StudyRow("row", CONFIGS["dakb_vgg16_cub"], TINY | options, 32)])

    def count_forward_images(seed_count):
        batch_sizes.clear()
        run_comparison(
            [study], [image_root], tmp_path, ComparisonSettings(seed_count, keep_features=True)
        )
        return sum(batch_sizes)

    first = count_forward_images(seed_count=1)
    shutil.rmtree(tmp_path / "runs")
    # The trial step and the model's timing. A trainable backbone adds two epochs of 12 images,
    # their divergence checks, and the 9 evaluation images.
    assert count_forward_images(seed_count=1) == 4 + 6 + (0 if frozen else 24 + 4 + 9) < first
    standalone = train(build_config(image_root, tmp_path / "standalone", **options))
    (run,) = (tmp_path / "runs").iterdir()
    torch.testing.assert_close(
        read_weights(run), read_weights(standalone.checkpoint), rtol=1e-3, atol=1e-4
    )
    # Another seed's backbone has other weights, and must not reuse these feature maps.
    assert count_forward_images(seed_count=2) == first


def test_frozen_backbone_keeps_its_weights_and_statistics(image_root, tmp_path):
    options = {"model.backbone.frozen": True, "default_hooks.checkpoint.max_keep_ckpts": -1}
    cfg = build_config(image_root, tmp_path, **options)
    train(cfg)
    updated = find_changed_weights(
        *(read_weights(f"{cfg.work_dir}/epoch_{epoch}.pth") for epoch in (1, 4))
    )
    assert {name.partition(".")[0] for name in updated} == {"neck", "head"}


def test_holdout_does_not_use_the_test_split(tmp_path):
    root = write_images(tmp_path / "photos", {"train": 5, "test": 2})
    study = Study("s", [StudyRow("row", CONFIGS["bcnn_vgg16_cub"], TINY, 32)])
    run_comparison([study], [root], tmp_path, ComparisonSettings(holdout=0.4))
    (record,) = tmp_path.glob("runs/*/record.json")
    evaluated = {key.split()[0] for key in json.loads(record.read_text())["hits"]}
    assert len(evaluated) == 6
    assert evaluated < {ImageRecord(path).identity.digest for path in root.glob("train/*/*.png")}
    assert resolve_data(root / "train", None).evaluation_split == "val"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (dict(config="dakb_vgg16_cub", options={"model.head.alpha": 7}), "row 'bad': alpha"),
        (dict(config="missing"), "no config missing"),
        (dict(confg="dakb_vgg16_cub"), "row 'bad' takes config"),
    ],
)
def test_invalid_last_row_fails_before_any_training(image_root, tmp_path, row, message):
    study = write_study(tmp_path, {"good": dict(config="bcnn_vgg16_cub"), "bad": row})
    with pytest.raises(UserError, match=message):
        run_comparison(
            load_studies([str(study)]), [image_root], tmp_path / "out", ComparisonSettings()
        )
    assert not (tmp_path / "out").exists()


def test_divergent_row_is_reported_and_later_rows_run(image_root, tmp_path):
    divergent = {"optim_wrapper.optimizer.lr": 1e30}
    changes = {"first": {}, "divergent": divergent, "last": {"model.head.method": "isqrt"}}
    rows = [
        StudyRow(name, CONFIGS["bcnn_vgg16_cub"], TINY | options, 32)
        for name, options in changes.items()
    ]
    result = run_comparison([Study("s", rows)], [image_root], tmp_path, ComparisonSettings())
    assert len(result.failures) == 1 and result.failures[0].startswith("divergent")
    assert "| last |" in result.table_paths[0].read_text()


@pytest.mark.parametrize("model", ["dakb_vgg16", "pyramid_lstm_resnet50"])
def test_cub_config_gets_the_aircraft_protocol(model, tmp_path):
    cfg = load_config(f"{model}_cub")
    expected = load_config(f"{model}_aircraft")
    replace_datasets(cfg, ComparisonData(tmp_path, "aircraft", "test", 0), 0)
    for loader in ("train_dataloader", "test_dataloader"):
        for key in ("type", "split", "pipeline"):
            assert cfg[loader].dataset[key] == expected[loader].dataset[key]


@pytest.mark.parametrize("name", list_shipped_configs("studies"))
def test_shipped_study_rows_build_and_are_distinct(name):
    (study,) = load_studies([name])
    seen = set()
    for row in study.rows:
        cfg = load_config(row.config, image_size=row.image_size, options=row.options)
        seen.add(repr(cfg.to_dict()))
        apply_options(cfg, {"model.head.num_classes": 3})
        backbones = [branch.backbone for branch in list_branches(cfg.model)]
        vits = [backbone for backbone in backbones if backbone.model_name.startswith(("vit", "hf"))]
        for vit in vits:
            vit.timm_options = {"depth": 1}
        device = torch.device("cpu" if vits else "meta")  # Older ViTs need real tensors.
        with device, skip_pretrained_weights():
            MODELS.build(cfg.model)
    assert len(seen) == len(study.rows)


@pytest.mark.parametrize(("classifier_type", "passes"), [("FineGrained", 1), ("Refinement", 2)])
def test_model_cost_matches_a_manual_count(classifier_type, passes):
    backbone = dict(type="TimmFeatures", model_name="vgg11", out_indices=0)
    head = dict(type="BilinearHead", num_classes=5)
    model = MODELS.build(
        dict(type=f"{classifier_type}Classifier", backbone=backbone, head=head)
    ).eval()
    cost = measure_model_cost(model, torch.rand(1, 3, 32, 32))
    descriptor = 64 * 65 // 2
    assert cost.classifier_parameters == 5 * descriptor + 5
    assert cost.parameters - cost.classifier_parameters == 64 * 27 + 64
    assert cost.classifier_flops == passes * 2 * 5 * descriptor
    assert cost.flops - cost.classifier_flops == passes * 2 * 32 * 32 * (64 * 27 + 64 * 64)


def test_baseline_may_lack_the_module_of_an_inherited_custom_key(image_root, tmp_path):
    config = "dakb_resnet50_tuned_cub"
    require_buildable(build_config(image_root, tmp_path, config, **{"model.neck": None}))
    misspelt = {"optim_wrapper.paramwise_cfg.custom_keys.nek.lr_mult": 2}
    with pytest.raises(UserError, match="did you mean 'neck'"):
        require_buildable(build_config(image_root, tmp_path, config, **misspelt))
