import csv
import json
import shutil
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import HOSTILE_CLASSES, read_files, run_command, run_dakb, write_image, write_images
from PIL import Image

from dakb_mm import Predictor
from dakb_mm.apis.predictor import Prediction
from dakb_mm.apps.predict.sorting import REVIEW_DIRECTORY_NAME, ImageSorter
from dakb_mm.datasets.custom.own_images import read_image_table


@pytest.fixture
def pool(tmp_path, monkeypatch):
    """Nine images in three directories, which share three file names."""
    monkeypatch.chdir(tmp_path)
    return write_images(Path("pool"), {"": 3}, "abc")


@pytest.fixture
def load_spy(monkeypatch):
    """Records the images that are read, and raises KeyboardInterrupt at ``interrupt_path``."""

    def record_load(self, source):
        if source == spy.interrupt_path:
            raise KeyboardInterrupt
        spy.paths.append(source)
        return load(self, source)

    load = Predictor._load_pixels
    spy = SimpleNamespace(paths=[], interrupt_path=None)
    monkeypatch.setattr(Predictor, "_load_pixels", record_load)
    return spy


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("change", "expected_read_count"),
    [("nothing", 3), ("journal", 5), ("image", 7), ("option", 9), ("model", 9)],
)
def test_interrupted_job_resumes_from_its_valid_batches(
    closed_form_run, dakb_run, pool, load_spy, change, expected_read_count
):
    model = closed_form_run
    options = [pool, "--batch-size", 2]
    load_spy.interrupt_path = "pool/c/0.png"
    assert run_dakb("predict", model, *options, "--out", "out/p.json") == 130
    assert not Path("out/p.json").exists()
    if change == "journal":
        (journal,) = Path("out").glob("*/answers")
        journal.write_bytes(journal.read_bytes()[:-9])
    if change == "image":
        write_image(pool / "a/2.png", tint=1, size=(50, 50))
    model = dakb_run if change == "model" else model
    options += ["--flip"] if change == "option" else []
    load_spy.interrupt_path = None
    load_spy.paths.clear()
    assert run_dakb("predict", model, *options, "--out", "out/p.json") == 0
    assert len(load_spy.paths) == expected_read_count
    assert run_dakb("predict", model, *options, "--out", "uninterrupted.json") == 0
    assert Path("out/p.json").read_bytes() == Path("uninterrupted.json").read_bytes()
    assert sorted(path.name for path in Path("out").iterdir()) == [".dakb_outputs", "p.json"]


def test_non_finite_logits_give_an_error_row(closed_form_run, pool, monkeypatch):
    load = Predictor._load_pixels
    monkeypatch.setattr(
        Predictor,
        "_load_pixels",
        lambda self, path: load(self, path) * (torch.nan if "b/1" in path else 1.0),
    )
    assert run_dakb("predict", closed_form_run, pool, "--out", "p.csv") == 1
    rows = read_csv("p.csv")
    assert [row["path"] for row in rows if "non-finite logits" in row["error"]] == ["pool/b/1.png"]
    assert sum(bool(row["class_1"]) for row in rows) == 8


def test_two_processes_resume_and_match_one_process(closed_form_run, pool, tmp_path, load_spy):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    launch += ["--nproc-per-node=2", "-m", "dakb_cli"]
    command = ["predict", closed_form_run, pool, "--batch-size", 2, "--device", "cpu", "--out"]
    load_spy.interrupt_path = "pool/b/1.png"
    assert run_dakb(*command, "two.json") == 130
    load_spy.interrupt_path = None
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    result = run_command(sys.executable, *launch, *command, "two.json", cwd=tmp_path, **loopback)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Wrote 9") == 1
    assert run_dakb(*command, "one.json") == 0
    assert Path("two.json").read_bytes() == Path("one.json").read_bytes()


def test_accept_prints_the_rule_and_marks_each_row(closed_form_run, pool, capsys):
    (pool / "z.jpg").write_text("damaged")
    model = Predictor(closed_form_run)
    rule = model.acceptance(0.7)
    rows = list(model.stream(pool, accept=0.7))
    expected = [row.decision for row in rows]
    assert expected[:-1] == [
        "accept" if row.margin >= rule.margin and not row.unfamiliar else "review"
        for row in rows[:-1]
    ]
    assert "accept" in expected and expected[-1] == "review"
    for out in ("p.csv", "p.json"):
        assert run_dakb("predict", closed_form_run, pool, "--accept", 0.7, "--out", out) == 1
        assert rule.describe() in capsys.readouterr().err
    for written in (read_csv("p.csv"), json.loads(Path("p.json").read_bytes())):
        assert [row["decision"] for row in written] == expected

    assert (
        run_dakb("predict", closed_form_run, pool / "a", "--accept", 0.999, "--sort-into", "out")
        == 0
    )
    output = capsys.readouterr()
    assert "Nothing can be accepted" in output.err and output.out.count(" review ") == 3
    assert [path.name for path in Path("out").iterdir()] == [REVIEW_DIRECTORY_NAME]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--accept", 98], "like 0.98"),
        (["--accept", 0.9, "--flip"], "leave flip out"),
        (["--link"], "add --sort-into"),
        (["--sort-into", "."], "another directory"),
        (["--out", "p.txt"], "ends in .csv"),
    ],
)
def test_invalid_options_fail_before_any_image_is_read(
    closed_form_run, pool, load_spy, capsys, options, message
):
    assert run_dakb("predict", closed_form_run, pool, *options) == 1
    assert message in capsys.readouterr().err and not load_spy.paths


@pytest.mark.parametrize("link", [[], ["--link"]])
def test_sorting_is_idempotent_and_keeps_manual_corrections(closed_form_run, pool, link):
    Image.new("RGB", (40, 40), "white").save(pool / "a/ood.png")
    before = read_files(pool)
    out = pool / "sorted"
    predictions = Predictor(closed_form_run).predict(pool)
    assert any(row.unfamiliar for row in predictions)
    assert run_dakb("predict", closed_form_run, pool, "--sort-into", out, *link) == 0
    assert {(path.parent.name, content) for path, content in read_files(out).items()} == {
        (REVIEW_DIRECTORY_NAME if row.unfamiliar else row.label, before[Path(row.source)])
        for row in predictions
    }
    assert {path.is_symlink() for path in read_files(out)} == {bool(link)}
    assert read_image_table(out).classes == tuple(sorted(HOSTILE_CLASSES))

    (out / "new").mkdir()
    next(iter(read_files(out))).rename(out / "new/renamed.png")
    corrected = read_files(out)
    assert run_dakb("predict", closed_form_run, pool, "--sort-into", out, *link) == 0
    assert read_files(pool) == before | corrected


def test_class_names_stay_distinct_and_inside_the_output_directory(pool, tmp_path):
    valid_names = ["a_b", "100%", "海鸥", "back\\slash", "-x"]
    unsafe_names = [
        "../../up",
        str(tmp_path / "root"),
        "..",
        ".",
        ".hidden",
        "a/b",
        "é" * 200,
        REVIEW_DIRECTORY_NAME,
    ]
    sorter = ImageSorter(Path("deep/out"), ["pool"])
    for name in valid_names + unsafe_names:
        sorter.add_image("pool/a/0.png", Prediction({name: 1.0}))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["deep", "pool"]
    assert {path.parent.parent for path in read_files("deep")} == {Path("deep/out")}
    classes = read_image_table(Path("deep/out")).classes
    assert len(classes) == len(valid_names + unsafe_names) and set(valid_names) < set(classes)


@pytest.mark.parametrize("out", ["p.csv", "pool/p.csv", "far/away/p.csv"])
def test_reviewed_csv_loads_as_a_dataset_from_any_directory(
    closed_form_run, pool, out, monkeypatch
):
    shutil.copy(pool / "a/0.png", "=odd.png")
    write_images(
        Path("far/away/pool"), {"": 3}, "abc"
    )  # Other images with the same relative paths.
    assert (
        run_dakb("predict", closed_form_run, pool, "=odd.png", "--accept", 0.7, "--out", out) == 0
    )
    header, *lines = Path(out).read_text(encoding="utf-8").splitlines()
    lines = [f"{header},label", *(f"{line},{'uv'[index % 2]}" for index, line in enumerate(lines))]
    Path(out).write_text("\n".join(lines), encoding="utf-8")
    expected = {path.resolve() for path in [*pool.glob("*/*.png"), Path("=odd.png")]}
    reviewed = Path(out).resolve()
    monkeypatch.chdir("far")
    data = read_image_table(reviewed)
    assert data.classes == ("u", "v")
    assert {Path(row.name).resolve() for row in data.rows if row.label} == expected
