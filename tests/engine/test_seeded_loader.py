"""Random transforms do not depend on the workers, or on an interruption."""

import multiprocessing

from helpers import build_tiny_config, find_changed_weights, read_weights

from dakb_mm.apis import train


def test_resumed_run_is_exact_for_any_worker_count(image_root, tmp_path):
    def build_config(name, workers):
        options = {"train_dataloader.num_workers": workers, "train_cfg.stage1_epochs": 1}
        cfg = build_tiny_config(image_root, tmp_path / name, {**options, "train_cfg.max_epochs": 3})
        cfg.train_dataloader.dataset.pipeline.insert(1, {"type": "ColorJitter", "brightness": 0.5})
        return cfg

    earlier_processes = set(multiprocessing.active_children())
    expected = read_weights(train(build_config("a", 1)).checkpoint)
    for name, workers in (("b", 1), ("c", 0)):
        resumed = train(build_config(name, workers), resume=str(tmp_path / "a/epoch_2.pth"))
        assert not find_changed_weights(expected, read_weights(resumed.checkpoint))
        assert set(multiprocessing.active_children()) <= earlier_processes
