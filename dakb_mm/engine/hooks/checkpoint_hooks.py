"""Hooks that save checkpoints safely, and check that a loaded one fits the model."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from mmengine.dist import barrier, is_main_process
from mmengine.hooks import CheckpointHook, Hook
from mmengine.model import BaseTTAModel
from mmpretrain.registry import HOOKS
from torch import Tensor

from ...checkpoints.work_dir import list_checkpoints
from ...models import contract
from ...models.backbones.timm_features import STATISTICS_BUFFER
from ...utils.errors import UserError
from ...utils.files import write_text_atomically
from .. import feature_steps
from ..config import RUNNER_TYPE

if TYPE_CHECKING:
    from ..runners import FineGrainedRunner

# Healthy logits are in the tens. Beyond this magnitude the weights are about to overflow.
_MAX_LOGIT = 1e4
_PROBE_IMAGE_COUNT = 2


@HOOKS.register_module()
class SafeCheckpointHook(CheckpointHook):
    """Saves checkpoints to a local directory, and never leaves a run without a loadable one.

    It deletes a checkpoint only after the next is completely written, and stops a diverged run.

    Args:
        interval: Save every so many epochs.
        max_keep_ckpts: Keep this many of the newest; -1 keeps all.
        **kwargs: As for ``CheckpointHook``.
    """

    runner_type = RUNNER_TYPE
    best_ckpt_path: str | None

    def __init__(self, interval: int = 1, max_keep_ckpts: int = 2, **kwargs: Any) -> None:
        super().__init__(interval=interval, max_keep_ckpts=-1, **kwargs)
        self._keep_count = max_keep_ckpts
        self._last_batch: Any = None

    @property
    def _directory(self) -> Path:
        return Path(str(self.out_dir))

    def before_train(self, runner: "FineGrainedRunner") -> None:
        super().before_train(runner)
        self.out_dir = str(runner.run_dir.directory.absolute())

    def ensure_final_checkpoint(self, runner: "FineGrainedRunner") -> Path:
        """Save the last step if needed, and return the best checkpoint or else the last."""
        step = runner.epoch if self.by_epoch else runner.iter
        last_path = self._directory / self.filename_tmpl.format(step)
        barrier()
        if is_main_process() and not last_path.is_file():
            meta = {"epoch": runner.epoch, "iter": runner.iter}
            self._save_checkpoint_with_step(runner, step, meta)
        barrier()
        best_paths = self._list_best_checkpoints(self.key_indicators[0]) if self.save_best else []
        return best_paths[-1] if best_paths else last_path

    def after_train_iter(
        self,
        runner: "FineGrainedRunner",
        batch_idx: int,
        data_batch: Any = None,
        outputs: Any = None,
    ) -> None:
        self._last_batch = data_batch
        super().after_train_iter(runner, batch_idx, data_batch, outputs)

    def after_train_epoch(self, runner: "FineGrainedRunner") -> None:
        self._raise_if_diverged(runner)
        super().after_train_epoch(runner)

    def _raise_if_diverged(self, runner: "FineGrainedRunner") -> None:
        batch = self._last_batch
        self._last_batch = None
        if batch is None or not _has_diverged(runner.unwrapped_model, batch):
            return
        is_stage1 = runner.record.state.stage == 1
        key = "train_cfg.stage1_optimizer.lr" if is_stage1 else "optim_wrapper.optimizer.lr"
        saved = list_checkpoints(self._directory, self.filename_tmpl)
        kept = f", and {saved[-1]} is kept" if saved else ""
        raise UserError(f"training diverged in epoch {runner.epoch + 1}{kept}: lower {key}")

    def _save_checkpoint_with_step(
        self, runner: "FineGrainedRunner", step: int, meta: dict
    ) -> None:
        """Replace mmengine 0.10.7's method, which writes paths in the locale's encoding."""
        self._raise_if_diverged(runner)
        path = self._directory / self.filename_tmpl.format(step)
        self.last_ckpt = str(path)
        runner.message_hub.update_info("last_ckpt", self.last_ckpt)
        runner.save_checkpoint(
            str(path.parent),
            path.name,
            save_optimizer=self.save_optimizer,
            save_param_scheduler=self.save_param_scheduler,
            meta=meta,
            by_epoch=self.by_epoch,
            **self.args,
        )
        if not is_main_process():
            return
        write_text_atomically(Path(runner.work_dir, "last_checkpoint"), self.last_ckpt)
        if self._keep_count > 0:
            saved_paths = list_checkpoints(self._directory, self.filename_tmpl)
            for old_path in saved_paths[: -self._keep_count]:
                old_path.unlink()

    def _list_best_checkpoints(self, key: str) -> list[Path]:
        # Until a resumed run validates, it has not resolved 'auto' to a metric.
        if key == "auto":
            return sorted(self._directory.glob("best_*.pth"), key=lambda path: path.stat().st_mtime)
        template = f"best_{key}_{self.filename_tmpl}".replace("/", "_")
        return list_checkpoints(self._directory, template)

    def _save_best_checkpoint(self, runner: "FineGrainedRunner", metrics: dict) -> None:
        if not self.save_best:
            return
        # The parent class would delete the earlier best before saving the new one, so hide it.
        self.best_ckpt_path = None
        self.best_ckpt_path_dict = dict.fromkeys(self.key_indicators)
        super()._save_best_checkpoint(runner, metrics)
        if is_main_process():
            for key in self.key_indicators:
                for path in self._list_best_checkpoints(key)[:-1]:
                    path.unlink()


@torch.no_grad()
def _has_diverged(model: contract.Classifier, batch: Any) -> bool:
    """Check the weights and then the logits, which can overflow while the weights are finite."""
    if not torch.stack([weight.sum() for weight in model.parameters()]).isfinite().all():
        return True
    modes = {module: module.training for module in model.modules()}
    model.eval()
    logits = None
    if feature_steps.is_feature_batch(batch):
        logits = feature_steps.compute_pass_logits(model, batch)
    elif isinstance(batch, dict) and "inputs" in batch:
        images = model.data_preprocessor({"inputs": batch["inputs"][:_PROBE_IMAGE_COUNT]})["inputs"]
        logits = model(images)
    for module, is_training in modes.items():
        module.training = is_training
    return isinstance(logits, Tensor) and not logits.abs().max() < _MAX_LOGIT


@HOOKS.register_module()
class CheckpointMatchHook(Hook):
    """Refuses to test or resume weights that do not match the model exactly.

    Fine-tuning through ``load_from`` may still load a subset of the weights.
    """

    runner_type = RUNNER_TYPE

    def before_run(self, runner: "FineGrainedRunner") -> None:
        checkpoint = runner.plan.checkpoint
        if checkpoint is None:
            return
        model = runner.unwrapped_model
        model = model.module if isinstance(model, BaseTTAModel) else model
        for module in contract.find_modules(model, contract.ExpectsCheckpoint):
            module.expect_checkpoint()
        if not runner.plan.restores_checkpoint:
            return
        mismatch = next(_find_mismatches(model.state_dict(), checkpoint.weights), None)
        if mismatch:
            raise UserError(
                f"{checkpoint.path} does not fit this config ({mismatch}): "
                "use the config.py in its work dir"
            )


def _find_mismatches(expected: dict[str, Tensor], stored: dict[str, Tensor]) -> Iterator[str]:
    for name, tensor in expected.items():
        if name.endswith(STATISTICS_BUFFER):  # A checkpoint need not have it.
            continue
        if name not in stored:
            yield f"it lacks {name}"
        elif stored[name].shape != tensor.shape:
            yield f"{name} was {tuple(stored[name].shape)} and is now {tuple(tensor.shape)}"
    for name in stored.keys() - expected.keys():
        yield f"the model lacks {name}"
