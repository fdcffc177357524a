"""Training by the closed-form fit, with a runner and without one."""

import csv
import itertools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from helpers import (
    HOSTILE_CLASSES,
    TINY_VIT,
    InterruptAtEpoch,
    build_closed_form_config,
    build_tiny_config,
    build_tiny_pyramid_config,
    find_changed_weights,
    read_weights,
    run_dakb,
    write_image,
    write_images,
)
from mmengine.runner import Runner
from mmpretrain.registry import MODELS
from PIL import Image

from dakb_mm import Predictor
from dakb_mm.apis import load_config, train
from dakb_mm.apis.closed_form import get_ood_detector, score_cross_validation
from dakb_mm.apis.explain import explain
from dakb_mm.checkpoints.schema import encode_record
from dakb_mm.evaluation.functional.score import OUT_OF_FOLD
from dakb_mm.features import Views
from dakb_mm.fit import fit_classifier
from dakb_mm.models import FineGrainedClassifier
from dakb_mm.utils.errors import UserError
from dakb_mm.utils.registry import flatten_config

FLAGS = ["--image-size", 32, "--cfg-options"]
FLAGS += [f"{key}={value}" for key, value in TINY_VIT.items()]


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_csv_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def train_without_runner(data_root, work_dir, options=None):
    return train(build_closed_form_config(data_root, work_dir, options), always_use_runner=False)


def list_training_paths(predictor):
    return [image.path for image in predictor.record.metadata.images.train]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model.head.standardize": False},
        {"train_cfg.cache": False},
        {"custom_hooks": [{"type": "EMAHook"}]},
    ],
    ids=str,
)
def test_stored_classifier_is_fitted_to_training_images_only(image_root, options):
    result = train(build_closed_form_config(image_root, "run", options))
    assert [score.split for score in result.scores] == [OUT_OF_FOLD, "val", "test"]
    model = Predictor("run", precision="full")
    paths = list_training_paths(model)
    assert len(paths) == 12 and all("train" in Path(path).parts for path in paths)
    embeddings = torch.from_numpy(model.describe(paths))
    fit = fit_classifier(embeddings, model.cross_validation.labels, 3)
    expected = embeddings @ fit.weight.mT + fit.bias
    torch.testing.assert_close(model.compute_logits(paths), expected, atol=0.02, rtol=0.01)


def test_command_builds_no_runner_and_prints_out_of_fold_accuracy(capsys, monkeypatch):
    monkeypatch.setattr(Runner, "__init__", None)
    write_images(Path("my images"), {"": 4})
    assert run_dakb("train", "dakb_dinov2_own", "--data-root", "my images", *FLAGS) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 30
    assert "training photos, each left out" in lines[-4] and "95% interval" in lines[-4]
    assert any("too few" in line for line in lines)
    assert lines[-2] == "Next: dakb report 'work_dirs/my images' --out report.html"


def test_verbose_flag_does_not_select_runner(image_root, monkeypatch):
    monkeypatch.setattr(Runner, "__init__", None)
    assert run_dakb("train", "dakb_dinov2_own", "--data-root", image_root, "--verbose", *FLAGS) == 0


@pytest.fixture(scope="module", params=[False, True], ids=["random reduction", "fitted reduction"])
def runner_run(request, tmp_path_factory):
    """A run through the runner, on imbalanced classes with one wrong label."""
    directory = tmp_path_factory.mktemp("routes")
    root = write_images(directory / "images", {"train": 8, "val": 2, "test": 2})
    write_images(root, {"val": 7}, ["finch"])
    (root / "train/finch/0.png").rename(root / "train/gull/wrong.png")
    torch.save(timm.create_model("test_vit").state_dict(), directory / "weights.pth")
    options = {
        "model.backbone.checkpoint_path": str(directory / "weights.pth"),
        "model.head.fit_reduction": request.param,
    }
    result = train(build_closed_form_config(root, directory / "run", options))
    return SimpleNamespace(root=root, options=options, work_dir=directory / "run", result=result)


@pytest.mark.parametrize("cache", [False, True])
def test_both_routes_write_same_model_record_and_diagnostics(runner_run, cache):
    options = runner_run.options | {"train_cfg.cache": cache}
    result = train_without_runner(runner_run.root, "run", options)
    assert Path(result.checkpoint).name == "model.safetensors"
    assert result.notes == runner_run.result.notes
    lines = [score.format_line() for score in result.scores]
    assert lines == [score.format_line() for score in runner_run.result.scores]
    assert "wrong.png" in Path("run/label_suspects.csv").read_text(encoding="utf-8")
    for name in ("label_suspects.csv", "class_accuracy.csv"):
        assert read_csv_rows(Path("run", name)) == read_csv_rows(runner_run.work_dir / name)

    actual = Predictor("run")
    expected = Predictor(runner_run.work_dir)
    logits = [model.compute_logits(runner_run.root / "test") for model in (actual, expected)]
    torch.testing.assert_close(*logits, atol=1e-3, rtol=0)
    actual_fields = flatten_record(actual.record)
    expected_fields = flatten_record(expected.record)
    assert actual_fields.keys() == expected_fields.keys()
    for key, value in expected_fields.items():
        if isinstance(value, float | torch.Tensor):
            torch.testing.assert_close(actual_fields[key], value, atol=1e-3, rtol=1e-3, msg=key)
        else:
            assert actual_fields[key] == value, key


def flatten_record(record):
    """Return the stored values by dotted key, except those that may differ between the routes."""
    stored = encode_record(record)
    del stored["progress"]["training_seconds"]
    del stored["progress"]["top1_by_epoch"]  # Only a runner has a validation curve.
    for score in stored["scores"]:
        score["intervals"] = {
            name: dict(enumerate(bounds)) for name, bounds in score["intervals"].items()
        }
    fields = dict(flatten_config(stored))
    fields.pop("recipe.train_cfg.cache", None)
    return fields


def test_subclass_extract_feat_is_used_for_every_image(image_root, monkeypatch):
    class NegatingClassifier(FineGrainedClassifier):
        def extract_feat(self, inputs, stage="neck"):
            return super().extract_feat(-inputs, stage)

    monkeypatch.setitem(MODELS.module_dict, "NegatingClassifier", NegatingClassifier)
    options = {"model.type": "NegatingClassifier", "model.head.fit_reduction": True}
    train(build_closed_form_config(image_root, "run", options))
    model = Predictor("run")
    embeddings = torch.from_numpy(model.describe(list_training_paths(model)))
    similarities = get_ood_detector(model.record.evaluation).find_nearest(embeddings, 1)[1]
    assert similarities.min() > 0.999
    assert not model.network.runs_on_maps


def test_retraining_shares_backbone_file_and_archives_each_model():
    root = write_images(Path("images"), {"": 4})
    logits = []
    for index in range(3):
        write_image(root / "gull" / f"new{index}.png", 1)
        train_without_runner(root, "run")
        logits.append(Predictor("run").compute_logits(root / "wren").tolist())
    assert len(list(Path("run").rglob("backbone_*"))) == 1 and not list(Path("run").rglob("*.pth"))
    shutil.move("run", "moved")
    earlier = [
        Predictor(archive).compute_logits(root / "wren").tolist()
        for archive in Path("moved").glob("previous_*")
    ]
    assert sorted(earlier) == sorted(logits[:2])


@pytest.fixture(scope="module")
def replaceable_run(tmp_path_factory):
    """A work dir with a model of three classes, and its data, which has gained a fourth."""
    directory = tmp_path_factory.mktemp("replaceable")
    root = write_images(directory / "images", {"": 3})
    train_without_runner(root, directory / "run")
    write_image(root / "tern/0.png")
    return directory


@pytest.mark.parametrize("rename_count", range(14))
def test_interrupted_replacement_leaves_loadable_model(replaceable_run, rename_count, monkeypatch):
    original_rename = Path.rename
    counter = itertools.count()

    def rename_until_interrupted(path, target):
        if next(counter) == rename_count:
            raise KeyboardInterrupt
        return original_rename(path, target)

    shutil.copytree(replaceable_run / "run", "run")
    cfg = build_closed_form_config(replaceable_run / "images", "run")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename_until_interrupted)
        train(cfg, always_use_runner=False)
    assert "tern" in Predictor("run").classes
    train(cfg, always_use_runner=False)
    archives = Path("run").glob("previous_*")
    assert sorted(len(Predictor(archive).classes) for archive in archives) == [3, 4]


def test_model_does_not_overwrite_user_file(image_root):
    Path("run").mkdir()
    Path("run/config.json").write_text("mine")
    with pytest.raises(UserError, match=r"config\.json, which this package did not write"):
        train(build_closed_form_config(image_root, "run"), always_use_runner=False)


def test_fine_tuning_finished_fit_keeps_score_and_ood_detector(capsys):
    write_images(Path("images"), {"": 10})
    command = ("train", "dakb_dinov2_own", "--data-root", "images", *FLAGS)
    assert run_dakb(*command) == 0
    assert run_dakb(*command, "--resume") == 0
    assert "only scored" in capsys.readouterr().out
    assert run_dakb(*command, "--resume", "--fine-tune", 1) == 0
    output = capsys.readouterr().out
    assert "on 6 held-out images (val)" in output
    assert "Before fine-tuning, top-1 on the same 6" in output
    assert Predictor("work_dirs/images").predict(Image.new("RGB", (40, 40), "white"))[0].unfamiliar


def test_changed_data_does_not_change_out_of_fold_score(capsys):
    root = write_images(Path("images"), {"": 6})
    (score,) = train_without_runner(root, "run").scores
    write_image(root / "gull/new.png", 1)
    (root / "wren/0.png").rename(root / "gull/moved.png")
    assert run_dakb("test", "run") == 0
    note, line = capsys.readouterr().out.splitlines()[-2:]
    assert line == score.format_line()
    assert note.startswith("2 image(s) have been added, removed or rel")
    assert run_dakb("report", "run", "--out", "report.html") == 0
    assert "2 image(s) have been added" in Path("report.html").read_text(encoding="utf-8")


def test_class_prior_is_validated_first_and_stored_in_config(image_root, capsys):
    command = ("train", "dakb_dinov2_own", "--data-root", image_root, *FLAGS, "--class-prior")
    assert run_dakb(*command, "gull=1", "wren=1") == 1
    assert "for 'finch'" in capsys.readouterr().err and not Path("work_dirs").exists()
    assert run_dakb(*command, "gull=8", "wren=1", "finch=1", "--work-dir", "run") == 0
    assert run_dakb("train", "run/config.py") == 0
    assert Predictor("run").cross_validation.log_prior.softmax(0).tolist() == pytest.approx(
        [0.1, 0.8, 0.1]
    )


def test_retraining_extracts_only_new_images(monkeypatch):
    root = write_images(Path("images"), {"": 5})
    train(build_closed_form_config(root, "run"))
    loaded_rows = []
    original_load_pixels = Views.load_pixels

    def record_load(views, row):
        loaded_rows.append(row)
        return original_load_pixels(views, row)

    monkeypatch.setattr(Views, "load_pixels", record_load)
    (root / "finch/0.png").rename(root / "gull/moved.png")
    for index in range(2):
        write_image(root / "tern" / f"{index}.png", 1)
    train(build_closed_form_config(root, "run"))
    assert len(loaded_rows) == 2
    assert Predictor("run").classes == ("finch", "gull", "tern", "wren")


def test_group_is_held_out_in_one_fold():
    write_images(Path("images"), {"": 4})
    files = sorted(Path("images").rglob("*.png"))
    lines = [f"{path},{path.parent.name},{path.parent.name}{int(path.stem) // 2}" for path in files]
    Path("labels.csv").write_text("\n".join(["path,label,group", *lines]))
    train_without_runner("labels.csv", "run")
    groups = Predictor("run").cross_validation.fold_ids.tolist()
    assert groups[::2] == groups[1::2]
    assert len(set(groups)) > 3  # The embeddings may merge some groups, but not every class's.


def test_images_seen_by_initial_weights_get_no_out_of_fold_score(image_root):
    tuned = train(build_closed_form_config(image_root, "first", fine_tune=1))
    assert [score.split for score in tuned.scores] == ["val", "test"]
    assert Predictor("first").predict(image_root / "test/wren/0.png")[0].unfamiliar is not None
    result = train(build_closed_form_config(image_root, "second", {"load_from": tuned.checkpoint}))
    assert OUT_OF_FOLD not in [score.split for score in result.scores]


def test_fine_tuning_holds_out_images_and_resumes():
    root = write_images(Path("images"), {"": 5})
    (score,) = train(build_closed_form_config(root, "run", fine_tune=2)).scores
    assert (score.split, score.image_count, score.training_overlap) == ("val", 3, 0)
    with pytest.raises(KeyboardInterrupt):
        train(build_closed_form_config(root, "stopped", fine_tune=2), hooks=[InterruptAtEpoch(2)])
    assert find_changed_weights(read_weights("stopped"), read_weights("run"))
    assert train(load_config("stopped/config.py"), resume=True).scores == [score]
    assert not find_changed_weights(read_weights("stopped"), read_weights("run"))


def test_wrong_label_is_first_candidate_in_table_and_report(closed_form_run):
    first = read_csv_rows(closed_form_run / "label_suspects.csv")[0]
    assert Path(first["path"]).name == "wrong.png"
    assert (first["given"], first["suggested"]) == ("'=1+1", HOSTILE_CLASSES[0])
    class_rows = read_csv_rows(closed_form_run / "class_accuracy.csv")
    assert [row["photos"] for row in class_rows] == ["11", "13", "12"]
    assert run_dakb("report", closed_form_run, "--out", "report.html") == 0
    page = Path("report.html").read_text(encoding="utf-8")
    assert "wrong.png" in page.partition("Training labels to check")[2]
    assert "needs 114" in page.partition("Accepting answers unseen")[2]
    assert "each left out in turn" in page and HOSTILE_CLASSES[0] not in page


def test_testing_without_other_images_prints_out_of_fold_score(closed_form_run, capsys):
    score = score_cross_validation(Predictor(closed_form_run).cross_validation)
    for config in ([], [closed_form_run / "config.py"]):
        assert run_dakb("test", *config, closed_form_run) == 0
        assert capsys.readouterr().out.splitlines()[-1] == score.format_line()
    assert score.split == OUT_OF_FOLD
    assert score.metrics["accuracy/top1"] == pytest.approx(100 - 100 / score.image_count)


def test_blank_image_is_flagged_as_ood_in_every_output(closed_form_run, capsys):
    in_distribution = [write_image(Path(f"new/{index}.png"), index) for index in range(12)]
    Image.new("RGB", (40, 40), "white").save("new/white.png")
    assert (
        sum(
            prediction.unfamiliar
            for prediction in Predictor(closed_form_run).predict(in_distribution)
        )
        <= 3
    )
    for out in (["--out", "p.csv"], ["--out", "p.json", "--flip"], []):
        assert run_dakb("predict", closed_form_run, "new", "--top-k", 1, *out) == 0
    assert capsys.readouterr().out.endswith("(unfamiliar)\n")
    row = read_csv_rows("p.csv")[-1]
    assert list(row) == ["path", "class_1", "probability_1", "error", "unfamiliar"]
    assert row["unfamiliar"] == "true"
    assert json.loads(Path("p.json").read_text(encoding="utf-8"))[-1]["unfamiliar"] is True


def test_neighbours_are_shown_only_while_their_files_are_unchanged():
    root = write_images(Path("images"), {"": 4})
    train_without_runner(root, "run")
    model = Predictor("run")
    original = (root / "gull/2.png").absolute()
    query = shutil.copy(original, "query.png")
    explanation = explain(model, query)
    assert Path(explanation.neighbours[0].path) == original
    assert [neighbour.class_name for neighbour in explanation.neighbours] == ["gull"] * 3
    assert np.ptp(explanation.heat_maps["Attention weights"])
    shutil.copy(root / "wren/0.png", original)
    assert original not in [Path(neighbour.path) for neighbour in explain(model, query).neighbours]
    shutil.rmtree(root)
    assert explain(model, query).neighbours == []


def test_linear_probe_classifies_class_token(image_root):
    options = {key: value for key, value in TINY_VIT.items() if "head" not in key}
    train(load_config("probe_dinov2_own", data_root=image_root, work_dir="run", options=options))
    model = Predictor("run", precision="full")
    images = torch.randn(2, 3, 64, 64)
    token = model.network.backbone.net.model.forward_features(images)[:, 0]
    torch.testing.assert_close(model.network(images), model.network.head.fc(token))
    assert run_dakb("explain", "run", image_root / "test/wren/0.png", "--out", "why") == 0


@pytest.mark.parametrize("build", [build_tiny_config, build_tiny_pyramid_config])
def test_stage2_follows_closed_form_fit_for_any_head(build, image_root):
    cfg = build(image_root, "run")
    cfg.train_cfg.update(direct_fit=True, stage1_epochs=1, max_epochs=2)
    train(cfg)
    fitted = Predictor("run/epoch_1.pth")
    assert fitted.cross_validation.estimate_accuracy().value == 100
    assert Predictor("run").cross_validation is None
    running_means = [
        tensor
        for name, tensor in read_weights(fitted.path).items()
        if name.endswith("norms.0.running_mean")
    ]
    assert all(mean.any() for mean in running_means)
