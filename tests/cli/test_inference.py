"""The commands that use a trained model."""

import csv
import html
import importlib.util
import json
import re
import shutil
import urllib.parse

import numpy as np
import pytest
import torch
from helpers import HOSTILE_CLASSES, build_tiny_config, run_dakb
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dakb_mm.apis import train
from dakb_mm.apis.explain import Explanation
from dakb_mm.apis.predictor import Prediction
from dakb_mm.apps.report.evaluation_page import compute_confusions
from dakb_mm.datasets.transforms import Crop
from dakb_mm.visualization.panels import Canvas


@pytest.fixture
def input_directory(hostile_image_root, tmp_path):
    """Six images, of which several share a name, and a damaged one."""
    directory = shutil.copytree(hostile_image_root / "val", tmp_path / "new")
    (directory / "0 damaged.jpg").write_text("x")
    return directory


def test_predict_writes_usable_images_and_fails_on_a_damaged_one(
    dakb_run, input_directory, tmp_path, capsys
):
    for name in ("out.json", "out.csv"):
        assert (
            run_dakb("predict", dakb_run, input_directory, "--out", tmp_path / name, "--top-k", 9)
            == 1
        )
        assert "0 damaged.jpg: damaged" in capsys.readouterr().err
    damaged, *entries = json.loads((tmp_path / "out.json").read_text(encoding="utf-8"))
    assert (damaged["top"], len(entries)) == ([], 6)
    assert all(entry["path"].split("/")[-2] == entry["top"][0]["class"] for entry in entries)

    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        damaged, *rows = csv.DictReader(file)
    assert "damaged" in damaged["error"]
    assert {row["class_1"] for row in rows} == {HOSTILE_CLASSES[0], "'=1+1", HOSTILE_CLASSES[2]}
    assert float(rows[0]["probability_3"]) == pytest.approx(
        entries[0]["top"][2]["probability"], abs=1e-6
    )


def test_predict_prints_a_line_for_each_image(either_run, hostile_image_root, capsys):
    assert run_dakb("predict", either_run, hostile_image_root / "val", "--flip") == 0
    output = capsys.readouterr()
    assert len(output.out.splitlines()) == 6
    assert "are uncalibrated" in output.err


def test_explain_draws_each_image_once(either_run, input_directory):
    for _ in range(2):
        assert (
            run_dakb(
                "explain", either_run, input_directory, "--out", input_directory / "explanations"
            )
            == 1
        )
    page = (input_directory / "explanations" / "explanations.html").read_text(encoding="utf-8")
    assert HOSTILE_CLASSES[0] not in page
    linked = {urllib.parse.unquote(name) for name in re.findall(r'src="\./(.*?)"', page)}
    assert linked == {path.name for path in (input_directory / "explanations").glob("*.png")}
    assert len(linked) == 6


def test_heat_map_and_boxes_are_drawn_in_the_crop_region():
    crop = Crop(torch.zeros(3, 50, 50), np.array([100.0, 0, 300, 200]))
    image = np.full((200, 400, 3), 128, np.uint8)
    heat = np.zeros((5, 5))
    heat[1, 4] = 1
    canvas = Canvas(Explanation(image, crop, Prediction(), heat), side=400)
    red, green, blue = np.asarray(canvas.draw_heat_map(heat)).astype(int).transpose(2, 0, 1)
    rows, columns = np.nonzero(red - np.maximum(green, blue) > 40)
    assert (rows.mean(), columns.mean()) == pytest.approx((60, 285), abs=6)
    framed = np.asarray(canvas.draw_boxes(np.zeros((0, 4)), np.array([[10.0, 5, 20, 25]])))
    assert Image.fromarray((framed == (255, 0, 0)).all(-1)).getbbox() == (140, 20, 181, 101)


def test_report_is_correct_self_contained_and_escaped(dakb_run, tmp_path, capsys):
    assert run_dakb("report", dakb_run, "--out", tmp_path / "report.html") == 0
    assert "Top-1: 83.3%" in capsys.readouterr().out
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(source == "data:" for source in re.findall(r'(?:src|href)="(.{5})', page))
    assert HOSTILE_CLASSES[0] not in page
    assert "<i>" not in page
    mistakes = html.unescape(page.partition("Worst mistakes")[2])
    assert mistakes.count("<figure>") == 1
    assert f"Called <b>{HOSTILE_CLASSES[0]}</b>" in mistakes
    assert "=1+1/<i>wrong.png" in mistakes


def test_report_accepts_a_pyramid_model_and_moved_data(pyramid_run, hostile_image_root, tmp_path):
    moved = shutil.copytree(hostile_image_root / "val", tmp_path / "moved")
    shutil.rmtree(moved / HOSTILE_CLASSES[0])
    assert run_dakb("report", pyramid_run, "--out", tmp_path / "r.html", "--data-root", moved) == 0
    assert "4 held-out images (val)" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_confused_pairs_count_both_directions():
    confusions = compute_confusions(
        tuple("abcde"), np.array([0, 0, 4, 4, 2]), np.array([4, 4, 0, 2, 2])
    )
    assert confusions["names"] == ["a", "c", "e"]
    assert confusions["pairs"] == [("a", "e", 2, 1), ("c", "e", 0, 1)]


def test_missing_extra_prints_the_install_command(dakb_run, tmp_path, monkeypatch, capsys):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *args: name != "onnxscript" and find_spec(name, *args),
    )
    assert run_dakb("export", dakb_run, "--out", tmp_path / "m.onnx") == 1
    assert "-m pip install onnxscript" in capsys.readouterr().err


def test_config_enables_tensorboard(image_root, tmp_path):
    backend = {"visualizer.vis_backends.0.type": "TensorboardVisBackend"}
    # mmengine keeps one visualizer for each name in a process.
    train(build_tiny_config(image_root, tmp_path, {**backend, "visualizer.name": "tensorboard"}))
    events = EventAccumulator(str(next(tmp_path.glob("*/vis_data")))).Reload()
    assert [event.step for event in events.Scalars("accuracy/top1")] == [2, 4]
