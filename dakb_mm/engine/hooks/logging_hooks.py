"""Hooks that report a run's progress, and the filter of the brief terminal log."""

import logging
from typing import TYPE_CHECKING, Any

from mmengine.fileio import dump
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS
from tqdm import tqdm

from ...evaluation.functional.score import TOP_1
from ..config import RUNNER_TYPE, get_stage_lengths

if TYPE_CHECKING:
    from ..runners import FineGrainedRunner

# Pass this as ``extra`` to show a line in the brief log.
ESSENTIAL = {"is_essential": True}
# mmengine 0.10.7 logs these warnings about its own code in every run.
_IGNORED_WARNINGS = (
    '"FileClient"',
    '"HardDiskBackend"',
    "The prefix is not set",
    "Failed to search",
)


def filter_terminal_log(logger: logging.Logger) -> None:
    """Show only warnings and ``ESSENTIAL`` lines on the terminal. The log file keeps every line."""
    for handler in logger.handlers:
        if not isinstance(handler, logging.FileHandler):
            handler.addFilter(_is_essential)
            handler.setFormatter(logging.Formatter("%(message)s"))


def _is_essential(record: logging.LogRecord) -> bool:
    is_ignored = str(record.msg).startswith(_IGNORED_WARNINGS)
    return "is_essential" in vars(record) or (record.levelno >= logging.WARNING and not is_ignored)


class ProgressHook(Hook):
    """Shows a progress bar for each stage that takes optimiser steps."""

    _bar: tqdm | None = None

    def before_train_iter(
        self, runner: "FineGrainedRunner", batch_idx: int, data_batch: Any = None
    ) -> None:
        if self._bar is not None:
            return
        title = "Fine-tuning"
        end = runner.max_iters
        if runner.record.state.stage == 1:
            title = "Training the classifier"
            end = get_stage_lengths(runner.cfg.train_cfg)[0] * len(runner.train_dataloader)
        self._bar = tqdm(desc=title, total=end - runner.iter, unit="step", disable=runner.rank != 0)

    def after_train_iter(
        self,
        runner: "FineGrainedRunner",
        batch_idx: int,
        data_batch: Any = None,
        outputs: Any = None,
    ) -> None:
        if self._bar is not None:
            self._bar.update()
            if self._bar.n == self._bar.total:
                self.close()

    def close(self) -> None:
        """End the bar's line, so that an error message starts on a new one."""
        if self._bar is not None:
            self._bar.close()
            self._bar = None


@HOOKS.register_module()
class ValidationRecordHook(Hook):
    """Records the top-1 accuracy of each validation in the checkpoint's training state."""

    runner_type = RUNNER_TYPE

    def after_val_epoch(self, runner: "FineGrainedRunner", metrics: dict | None = None) -> None:
        if runner.plan.is_training and metrics and TOP_1 in metrics:
            curve = {**runner.record.state.top1_by_epoch, runner.epoch: float(metrics[TOP_1])}
            runner.update_state(top1_by_epoch=curve)


@HOOKS.register_module()
class DumpMetricsHook(Hook):
    """Writes the metrics of a test to a file.

    Args:
        out_file_path: A JSON, YAML or pickle file.
    """

    def __init__(self, out_file_path: str) -> None:
        self.out_file_path = out_file_path

    def after_test_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        if runner.rank == 0:
            dump(metrics, self.out_file_path)
