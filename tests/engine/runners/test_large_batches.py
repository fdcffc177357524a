"""Two processes, gradient accumulation and mixed precision, against one float32 process."""

import shutil
import socket
import sys

import pytest
import torch
from helpers import (
    REPOSITORY,
    build_closed_form_config,
    build_tiny_config,
    build_tiny_pyramid_config,
    find_changed_weights,
    read_weights,
    run_command,
)

from dakb_mm.apis import evaluate, load_config, train
from dakb_mm.checkpoints import read_checkpoint
from dakb_mm.evaluation.functional.score import TOP_1

# No batch norm and no random flips, which depend on how a batch is divided.
BATCH_INDEPENDENT_OPTIONS = {
    "model.backbone.model_name": "test_convnext",
    "model.backbone.timm_options": {"ls_init_value": 1.0},
    "model.head.num_classes": 3,
    "model.head.reduced_channels": 8,
    "default_hooks.checkpoint.max_keep_ckpts": -1,
}

TRAINING_SCRIPT = """
import gc, sys, torch
import mmengine.config.config
from mmengine.hooks import Hook
from dakb_mm.apis import load_config, train

class SaveRankWeights(Hook):
    def after_run(self, runner):
        torch.save(runner.model.module.state_dict(), f"{name}-rank{runner.rank}.pt")

# The same two savings as in the conftest files.
gc.freeze()
mmengine.config.config.FormatCode = lambda text, **_: (text, False)
for name in sys.argv[1:]:
    source = name.removeprefix("resumed_")
    resume = source != name and f"{source}/epoch_1.pth"
    train(load_config(f"{source}.py", work_dir=name), resume=resume, hooks=[SaveRankWeights()])
"""


def build_dakb_config(image_root, work_dir, batch_size, options=None):
    options = {
        **BATCH_INDEPENDENT_OPTIONS,
        "train_dataloader.batch_size": batch_size,
        **(options or {}),
    }
    cfg = build_tiny_config(image_root, work_dir, options)
    cfg.train_dataloader.dataset.pipeline.pop(-2)
    return cfg


def build_full_pyramid_config(image_root, work_dir, batch_size):
    cfg = build_tiny_pyramid_config(image_root, work_dir)
    cfg.train_dataloader.batch_size = batch_size
    cfg.model.head.batch_norm = True
    cfg.model.erase_chance = 0.5
    return cfg


def build_pyramid_config(image_root, work_dir, batch_size):
    """Without batch statistics and random numbers, which differ between the ranks."""
    cfg = build_full_pyramid_config(image_root, work_dir, batch_size)
    cfg.train_dataloader.dataset.pipeline.pop(-2)
    cfg.model.head.batch_norm = False
    cfg.model.erase_chance = None
    return cfg


def build_unused_parameters_config(image_root, work_dir, batch_size):
    """timm keeps EfficientNet's later blocks, which then get no gradient."""
    options = {
        "model.backbone.model_name": "test_efficientnet",
        "model.backbone.timm_options": None,
    }
    return build_dakb_config(image_root, work_dir, batch_size, options)


def build_fine_tuning_config(image_root, work_dir, batch_size):
    options = {"train_dataloader.batch_size": batch_size}
    return build_closed_form_config(image_root, work_dir, options, fine_tune=1)


CONFIG_BUILDERS = {
    "dakb": build_dakb_config,
    "pyramid": build_pyramid_config,
    "full_pyramid": build_full_pyramid_config,
    "unused_parameters": build_unused_parameters_config,
    "fine_tuning": build_fine_tuning_config,
}


@pytest.fixture(scope="module")
def loopback_environment():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {"PORT": port, "GLOO_SOCKET_IFNAME": interface, "PYTHON": sys.executable}


@pytest.fixture(scope="module")
def two_rank_runs(image_root, tmp_path_factory, loopback_environment):
    """The directory in which two ranks have trained each config, and resumed two of them."""
    directory = tmp_path_factory.mktemp("ranks")
    for name, build_config in CONFIG_BUILDERS.items():
        build_config(image_root, name, 2).dump(directory / f"{name}.py")
    (directory / "train_configs.py").write_text(TRAINING_SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={loopback_environment['PORT']}"]
    names = [*CONFIG_BUILDERS, "resumed_dakb", "resumed_full_pyramid"]
    result = run_command(
        *torchrun, "train_configs.py", *names, cwd=directory, **loopback_environment
    )
    assert result.returncode == 0, result.stderr
    return directory


@pytest.fixture(scope="module")
def single_process_weights(image_root, tmp_path_factory):
    cfg = build_dakb_config(image_root, tmp_path_factory.mktemp("single"), 4)
    return read_weights(train(cfg).checkpoint)


def read_rank_weights(directory, name):
    return [torch.load(directory / f"{name}-rank{rank}.pt") for rank in (0, 1)]


def test_two_ranks_equal_one_process_for_dakb(two_rank_runs, single_process_weights):
    first, second = read_rank_weights(two_rank_runs, "dakb")
    assert not find_changed_weights(first, second)
    torch.testing.assert_close(first, dict(single_process_weights), atol=2e-5, rtol=1e-3)


def test_two_ranks_equal_one_process_for_pyramid(two_rank_runs, image_root, tmp_path):
    first, second = read_rank_weights(two_rank_runs, "pyramid")
    assert not find_changed_weights(first, second)
    expected = read_weights(train(build_pyramid_config(image_root, tmp_path, 4)).checkpoint)
    torch.testing.assert_close(first, dict(expected), atol=2e-5, rtol=1e-3)


def test_two_ranks_fine_tune_and_finalize_closed_form_fit(two_rank_runs):
    assert not find_changed_weights(*read_rank_weights(two_rank_runs, "fine_tuning"))
    record = read_checkpoint(two_rank_runs / "fine_tuning").record
    assert record.state.is_finished and record.evaluation.ood_detector
    assert record.evaluation.calibration.sample_count == 6
    assert [score.image_count for score in record.evaluation.scores] == [6, 9]


def test_two_ranks_resume_across_stages(two_rank_runs):
    expected = read_weights(two_rank_runs / "dakb/epoch_4.pth")
    torch.testing.assert_close(read_weights(two_rank_runs / "resumed_dakb/epoch_4.pth"), expected)
    changed = find_changed_weights(read_weights(two_rank_runs / "dakb/epoch_2.pth"), expected)
    assert {name.partition(".")[0] for name in changed} == {"backbone", "neck", "head"}


def test_full_pyramid_stays_synchronized_and_resumes(two_rank_runs):
    first, second = read_rank_weights(two_rank_runs, "full_pyramid")
    assert all("running_" in name for name in find_changed_weights(first, second))
    assert find_changed_weights(first, read_weights(two_rank_runs / "full_pyramid/epoch_1.pth"))
    torch.testing.assert_close(
        dict(read_weights(two_rank_runs / "resumed_full_pyramid")), dict(first)
    )


def test_one_process_tests_model_of_two_ranks(two_rank_runs):
    for name in ("dakb", "unused_parameters"):
        cfg = load_config(two_rank_runs / name / "config.py")
        # The config.py of an earlier release has this after a run on CPUs.
        cfg.model_wrapper_cfg = {"type": "MMDistributedDataParallel", "device_ids": None}
        assert evaluate(cfg, two_rank_runs / name).scores[0].image_count == 9
    assert not (two_rank_runs / ".dist_test").exists()


def test_dist_test_counts_each_image_once(image_root, tmp_path, loopback_environment):
    data = shutil.copytree(image_root, tmp_path / "images")
    # The first image, which pads the second rank's shard, is the only one that the model misses.
    (data / "test/wren/0.png").replace(data / "test/finch/00.png")
    (data / "test/finch/0.png").replace(data / "test/finch/9.png")
    cfg = build_dakb_config(
        data, tmp_path / "run", 4, {"train_cfg.stage1_epochs": 12, "train_cfg.max_epochs": 12}
    )
    cfg.default_hooks.checkpoint.interval = 12
    train(cfg)
    assert evaluate(cfg, tmp_path / "run").scores[0].metrics[TOP_1] == pytest.approx(800 / 9)
    script = REPOSITORY / "tools" / "dist_test.sh"
    result = run_command(script, "run/config.py", "run", 2, cwd=tmp_path, **loopback_environment)
    assert result.stdout.count("\nAccuracy (%) on 9 held-out images (test): top-1 88.9") == 1, (
        result.stderr
    )


def test_gradient_accumulation_equals_full_batch(single_process_weights, image_root, tmp_path):
    cfg = build_dakb_config(image_root, tmp_path, 2, {"optim_wrapper.accumulative_counts": 2})
    actual = read_weights(train(cfg).checkpoint)
    torch.testing.assert_close(actual, single_process_weights, atol=2e-5, rtol=1e-3)


def test_both_stages_run_in_bfloat16(single_process_weights, image_root, tmp_path):
    options = {
        "precision": "auto",
        "optim_wrapper.type": "AmpOptimWrapper",
        "optim_wrapper.dtype": "bfloat16",
    }
    result = train(build_dakb_config(image_root, tmp_path, 4, options))
    actual = read_weights(result.checkpoint)["head.fc.weight"]
    expected = single_process_weights["head.fc.weight"]
    assert 0 < (actual - expected).norm() < 0.1 * expected.norm()
