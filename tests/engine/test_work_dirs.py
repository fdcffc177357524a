"""A work dir belongs to one run, and no file that the package did not write is lost."""

import contextlib
import itertools
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    TINY_FLAGS,
    InterruptAtEpoch,
    build_tiny_config,
    find_changed_weights,
    read_files,
    read_weights,
    run_dakb,
    write_images,
)
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from dakb_mm.apis import train
from dakb_mm.checkpoints import WorkDir, read_checkpoint
from dakb_mm.utils.errors import UserError

STAGE1_ONLY = {"train_cfg.max_epochs": 2}


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stopped_copy(stopped_run):
    return shutil.copytree(stopped_run, Path("run"))


@pytest.fixture(scope="module")
def stage1_run(image_root, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp("stage1")
    train(build_tiny_config(image_root, work_dir, STAGE1_ONLY))
    return work_dir


@pytest.fixture
def finished_copy(stage1_run):
    return shutil.copytree(stage1_run, Path("run"))


@pytest.mark.parametrize("script", ["dakb", "mmpretrain"])
def test_copied_work_dir_resumes_in_place(stopped_copy, script):
    shutil.copytree("run", "copy")
    before = read_files("run")
    if script == "dakb":
        assert run_dakb("train", "copy/config.py", "--resume") == 0
    else:
        cfg = Config.fromfile("copy/config.py")
        cfg.update(resume=True, work_dir="./work_dirs/config")
        Runner.from_cfg(cfg).train()
    assert read_files("run") == before
    assert read_checkpoint("copy").record.state.is_finished
    assert not Path("work_dirs").exists()


def test_work_dir_config_is_refused_on_other_data(stopped_copy, capsys):
    write_images(Path("other"), {"": 3}, ("a", "b", "c"))
    before = read_files("run")
    assert run_dakb("train", "run/config.py", "--data-root", "other") == 1
    assert "holds a model of other data" in capsys.readouterr().err
    assert read_files("run") == before


def test_data_directories_with_same_name_do_not_share_work_dir(capsys):
    write_images(Path("birds/images"), {"": 3})
    write_images(Path("crows/images"), {"": 3}, ("rook", "raven"))
    flags = ["dakb_convnext_own", *TINY_FLAGS, "train_cfg.max_epochs=1", "--data-root"]
    assert run_dakb("train", *flags, "birds/images") == 0
    assert run_dakb("train", *flags, "crows/images") == 1
    assert "a --work-dir of its own" in capsys.readouterr().err
    assert "finch" in read_checkpoint("work_dirs/images").record.metadata.classes
    # The same images in a new directory are the same data.
    Path("birds").rename("moved")
    assert run_dakb("train", *flags, "moved/images") == 0


def test_second_run_is_refused_while_first_holds_lock(image_root):
    class StartSecondRun(Hook):
        def before_train(self, runner):
            with pytest.raises(UserError, match="another run is training"):
                train(build_tiny_config(image_root, "run"))
            self.was_called = True

    hook = StartSecondRun()
    train(build_tiny_config(image_root, "run", STAGE1_ONLY), hooks=[hook])
    assert hook.was_called
    with WorkDir("run").lock():
        pass


@pytest.mark.parametrize("name", ["config.py", "split.json", "unfinished_run/notes.txt"])
def test_conflicting_user_file_stops_run(image_root, name):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("mine")
    with pytest.raises(UserError, match="which this package did not write"):
        train(build_tiny_config(image_root, "."))
    assert Path(name).read_text() == "mine"


def test_user_config_and_cache_files_in_work_dir_are_kept(image_root):
    build_tiny_config(image_root, ".", STAGE1_ONLY).dump("mine.py")
    text = Path("mine.py").read_text() + "# A comment.\n"
    Path("mine.py").write_text(text)
    Path("descriptor_cache").mkdir()
    Path("descriptor_cache/mine.f32").write_text("mine")
    assert run_dakb("train", "mine.py", "--work-dir", ".") == 0
    assert Path("mine.py").read_text() == text
    assert [path.name for path in Path("descriptor_cache").iterdir()] == ["mine.f32"]


def test_edited_work_dir_config_is_backed_up(stopped_copy):
    with Path("run/config.py").open("a") as file:
        file.write("# My note.\n")
    assert run_dakb("train", "run/config.py", "--resume") == 0
    assert "My note" in next(Path("run").glob("config_before_*.py")).read_text()


def test_finished_model_stays_active_until_next_run_finishes(finished_copy, image_root):
    before = read_weights("run")
    cfg = build_tiny_config(image_root, "run", {"randomness.seed": 1})
    with pytest.raises(KeyboardInterrupt):
        train(cfg, hooks=[InterruptAtEpoch(3)])
    assert not find_changed_weights(before, read_weights("run"))
    assert not find_changed_weights(before, read_weights("run/epoch_2.pth"))
    assert "seed=0" in Path("run/config.py").read_text()

    assert train(cfg, resume=True).checkpoint == str(Path("run/epoch_4.pth").absolute())
    (archive,) = Path("run").glob("previous_*")
    assert not find_changed_weights(before, read_weights(archive))
    assert find_changed_weights(before, read_weights("run"))
    assert "seed=0" in (archive / "config.py").read_text()
    assert "seed=1" in Path("run/config.py").read_text()
    assert not Path("run/unfinished_run").exists()


def test_write_failure_is_reported_and_keeps_finished_model(finished_copy, image_root, monkeypatch):
    before = read_weights("run")

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", raise_disk_full)
    with pytest.raises(OSError, match=r"cannot write .*epoch_1.pth \(No space left"):
        train(build_tiny_config(image_root, "run"))
    assert not find_changed_weights(before, read_weights("run"))


def test_finished_model_stays_active_while_run_is_extended(finished_copy, image_root):
    cfg = build_tiny_config(image_root, "run", {"default_hooks.checkpoint.max_keep_ckpts": 1})
    with pytest.raises(KeyboardInterrupt):
        train(cfg, resume=True, hooks=[InterruptAtEpoch(3)])
    assert read_checkpoint("run").record.state.completed_steps == 2
    assert train(cfg, resume=True).checkpoint.endswith("epoch_4.pth")


def test_interrupted_promotion_leaves_new_model_active(monkeypatch):
    original_rename = Path.rename

    def rename_until_interrupted(path, target):
        next(remaining_renames)
        return original_rename(path, target)

    for rename_count in itertools.count():
        work_dir = WorkDir(Path(str(rename_count)))
        for run, text in ((work_dir, "old"), (work_dir.staging, "new")):
            run.write_text_file("config.py", text)
            for epoch in (1, 2):
                (run.directory / f"epoch_{epoch}.pth").write_text(f"{text} {epoch}")
            run.mark_finished(run.directory / "epoch_2.pth")
        remaining_renames = iter(range(rename_count))
        with monkeypatch.context() as patch, contextlib.suppress(StopIteration):
            patch.setattr(Path, "rename", rename_until_interrupted)
            work_dir.promote_staged_run()
        was_interrupted = work_dir.staging.has_manifest
        assert work_dir.find_active_checkpoint().read_text() == "new 2"
        work_dir.promote_staged_run()
        (archive,) = work_dir.directory.glob("previous_*")
        for directory, text in ((work_dir.directory, "new"), (archive, "old")):
            assert WorkDir(directory).finished_model.read_text() == f"{text} 2"
            assert (directory / "config.py").read_text() == text
        if not was_interrupted:
            break
    assert rename_count > 5


@pytest.mark.parametrize("command", ["predict", "test", "report", "explain"])
def test_command_warns_about_unfinished_model(stopped_run, image_root, command, capsys):
    images = [image_root / "val/gull/0.png"] if command in ("predict", "explain") else []
    out = ["--out", "out.html"] if command in ("report", "explain") else []
    assert run_dakb(command, stopped_run, *images, *out) == 0
    assert "epoch 3 of 4" in "".join(capsys.readouterr())


def test_command_overwrites_only_its_unmodified_output(dakb_run, hostile_image_root, capsys):
    predict = ["predict", dakb_run, hostile_image_root / "val", "--out", "labels.csv"]
    Path("labels.csv").write_text("mine")
    assert run_dakb(*predict) == 1
    assert "--force" in capsys.readouterr().err
    assert Path("labels.csv").read_text() == "mine"
    assert run_dakb(*predict, "--force") == run_dakb(*predict) == 0
    with Path("labels.csv").open("a") as file:
        file.write("my correction")
    assert run_dakb(*predict) == 1

    assert (
        run_dakb("explain", dakb_run, next(hostile_image_root.glob("val/*/0.png")), "--out", "why")
        == 0
    )
    assert run_dakb("report", dakb_run, "--out", "why/explanations.html") == 1


def test_command_output_is_not_read_as_data(dakb_run, capsys):
    root = write_images(Path("images"), {"": 2})
    assert run_dakb("data", "check", root) == 0
    before = capsys.readouterr().out
    for directory in ("why", "gull"):
        assert run_dakb("explain", dakb_run, root / "wren/0.png", "--out", root / directory) == 0
    assert run_dakb("predict", dakb_run, root, "--out", root / "predictions.csv") == 0
    capsys.readouterr()
    assert run_dakb("data", "check", root) == 0
    assert capsys.readouterr().out == before
