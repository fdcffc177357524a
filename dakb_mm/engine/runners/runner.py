"""The runner that executes a ``RunPlan``, and records the run in its work dir."""

import copy
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import master_only
from mmengine.runner import EpochBasedTrainLoop, TestLoop, ValLoop
from mmengine.runner.checkpoint import _load_checkpoint_to_model
from mmpretrain.registry import RUNNERS
from torch import nn

from ...checkpoints import EvaluationResult, ModelRecord, WorkDir, read_checkpoint
from ...checkpoints.schema import META_KEY, encode_record
from ...evaluation.scoring import score_dataset
from ...features.batching import set_max_batch_size
from ...models.backbones.pretrained import skip_pretrained_weights
from ...models.backbones.timm_features import load_missing_backbones
from ...models.config import add_preprocessor_config
from ...models.inference import InferenceModel
from ...utils.devices import report_out_of_memory
from ...utils.files import write_atomically
from ...utils.upstream import close_log_files, force_weights_only_loading
from ..config import normalize_config, upgrade_work_dir_config
from ..data import infer_class_count
from ..hooks.logging_hooks import ESSENTIAL, ProgressHook
from ..plan import RunPlan, RunResult, plan_test, plan_training, plan_validation
from .device_runner import DeviceRunner
from .two_stage_loop import TwoStageTrainLoop

# These are defined above the engine, in ``apis.hooks``, and are reached through the registry.
_APPLICATION_HOOKS = ("mmpretrain.ClosedFormFitHook", "mmpretrain.FinalizationHook")
_TRAINING_MEMORY_ADVICE = (
    "in training: halve train_dataloader.batch_size and double optim_wrapper.accumulative_counts, "
    "or lower the image size"
)


@RUNNERS.register_module()
class FineGrainedRunner(DeviceRunner):
    """Validates the config, the data and the work dir, and then trains on the device's fast path.

    It has three hook points of its own: ``fit_classifier`` replaces stage 1 in a closed-form run,
    ``finalize_run`` follows ``after_train``, and ``after_final_validation`` receives the final
    model's validation ``probabilities`` and ``labels``.

    Attributes:
        plan: What ``train`` or ``test`` executes.
        record: What the next checkpoint stores beside the weights.
        run_dir: Where the checkpoints go during training.
        shared_cache_directory: A cache of the backbone's maps that other runs use too.
        result: The outcome of ``train`` or ``test``.
    """

    plan: RunPlan
    record: ModelRecord
    run_dir: WorkDir
    shared_cache_directory: Path | None = None
    result = RunResult(None, ())
    _pending_plan: RunPlan | None = None

    @classmethod
    def from_cfg(cls, cfg: Any) -> "FineGrainedRunner":
        """Build a runner for MMPretrain's scripts. It plans in ``train`` or ``test``."""
        cfg = copy.deepcopy(cfg if isinstance(cfg, Config) else Config(cfg))
        upgrade_work_dir_config(cfg)
        cfg = normalize_config(cfg)
        infer_class_count(cfg)
        return super().from_cfg(cfg)  # type: ignore[return-value]

    @classmethod
    def from_plan(cls, plan: RunPlan) -> "FineGrainedRunner":
        """Build a runner whose next ``train`` or ``test`` call executes ``plan``."""
        runner: Any = super().from_cfg(plan.cfg)
        runner._pending_plan = plan
        return runner

    def update_state(self, **changes: Any) -> None:
        """Replace fields of the record's ``TrainingState``."""
        self.record = replace(self.record, state=replace(self.record.state, **changes))

    def set_evaluation(self, evaluation: EvaluationResult) -> None:
        """Replace the record's ``EvaluationResult``."""
        self.record = replace(self.record, evaluation=evaluation)

    def train(self) -> nn.Module:
        """Train the model, set ``result`` and return the model."""
        plan = self._pending_plan or plan_training(copy.deepcopy(self.cfg))
        with closing(plan.resources), report_out_of_memory(_TRAINING_MEMORY_ADVICE):
            self._apply_plan(plan)
            self._start_time = time.perf_counter() - plan.record.state.training_seconds
            for hook_type in _APPLICATION_HOOKS:
                self.register_hook({"type": hook_type})
            if plan.finished_checkpoint:
                # The log is in a temporary directory, and Windows cannot delete an open file.
                plan.resources.callback(close_log_files, self.logger)
                self.logger.info("This run is finished, so it is only scored.", extra=ESSENTIAL)
                self.call_hook("finalize_run")
                return self.model
            metadata = self.record.metadata
            model_config = add_preprocessor_config(metadata.model_config, self.unwrapped_model)
            self.record = replace(
                self.record, metadata=replace(metadata, model_config=model_config)
            )
            if self.cfg.get("brief_log"):
                progress_hook = ProgressHook()
                self.register_hook(progress_hook)
                plan.resources.callback(progress_hook.close)
            super().train()
        return self.model

    def test(self) -> dict:
        """Test the model that ``train`` stored, or else ``load_from``, and return the metrics."""
        plan = self._pending_plan
        if plan is None:
            cfg = copy.deepcopy(self.cfg)
            cfg.load_from = self.result.checkpoint or cfg.get("load_from")
            plan = plan_test(cfg)
        self._apply_plan(plan)
        temperature = self.record.evaluation.temperature
        if temperature != 1:
            # Test-time augmentation wraps the classifier.
            network = getattr(self.unwrapped_model, "module", self.unwrapped_model)
            InferenceModel(network, temperature).bind_to_network()
        with report_out_of_memory("in testing: lower test_dataloader.batch_size"):
            metrics = super().test()
        score = score_dataset(self.record.metadata, plan.datasets["test"], "test", metrics)
        path = plan.checkpoint.path if plan.checkpoint else None
        self.result = RunResult(path, [score], self.record.state.warnings)
        self._log_result()
        return metrics

    def val(self) -> dict:
        """Validate the model in memory, or else ``load_from``, and return the metrics."""
        if "plan" not in vars(self):
            self._apply_plan(plan_validation(copy.deepcopy(self.cfg)))
        return super().val()

    def _apply_plan(self, plan: RunPlan) -> None:
        self.plan = plan
        self.record = plan.record
        self._pending_plan = None
        self._resume = plan.is_resuming
        self._load_from = plan.checkpoint.path if plan.checkpoint else None
        cfg = plan.cfg
        if cfg.model != self.cfg.model:
            model = self.build_model(copy.deepcopy(cfg.model))
            self.model = self.wrap_model(cfg.get("model_wrapper_cfg"), model)
        self.cfg = copy.deepcopy(cfg)
        # mmengine formats the config's text for each checkpoint, which is slower than a small save.
        vars(self.cfg)["_format_python_code"] = False
        self._has_loaded = False  # An earlier call on this runner may have loaded other weights.

        sizes = {split: cfg[f"{split}_dataloader"].get("batch_size", 1) for split in plan.datasets}
        set_max_batch_size(self.unwrapped_model, min(sizes.values()))
        for split, dataset in plan.datasets.items():
            # Scoring uses no larger batches than training, so one setting bounds a run's memory.
            batch_size = min(sizes[split], sizes.get("train", sizes[split]))
            loader = {**cfg[f"{split}_dataloader"], "dataset": dataset, "batch_size": batch_size}
            loader = self.fast_path.configure_loader(loader)
            setattr(self, f"_{split}_dataloader", loader)
            loop = getattr(self, f"_{split}_loop")
            # A script may have built the loop already, to add a metric to it.
            if isinstance(loop, ValLoop | TestLoop):
                loop.dataloader = self.build_dataloader(loader, self.seed)
        if plan.is_training and "val" not in plan.datasets:
            self._val_loop = None

    def build_model(self, model: Any) -> nn.Module:
        with skip_pretrained_weights(bool(self._load_from or self._resume)):
            return super().build_model(model)

    def _init_model_weights(self) -> None:
        with force_weights_only_loading():  # An init_cfg may name a URL.
            super()._init_model_weights()

    def load_or_resume(self) -> None:
        self._load_planned_checkpoint()
        load_missing_backbones(self.model)

    def _load_planned_checkpoint(self) -> None:
        checkpoint = self.plan.checkpoint
        if self._has_loaded:
            return
        if checkpoint is None:
            if self.plan.is_training and self.cfg.get("resume"):
                self.logger.info("No checkpoint to resume from: starting at the beginning.")
            return
        if self.plan.is_resuming and isinstance(self.train_loop, TwoStageTrainLoop):
            self.train_loop.select_stage(self.record.state.stage)
        super().load_or_resume()
        checkpoint.content = {"meta": checkpoint.content.get("meta")}  # Frees the loaded weights.

    def load_checkpoint(
        self,
        filename: str,
        map_location: Any = "cpu",
        strict: bool = False,
        revise_keys: Sequence[tuple[str, str]] = (),
    ) -> dict:
        """Load a model of any released format, without executing code from it.

        The planned checkpoint is not read again. Tensors are read on the CPU, and are copied to the
        model's device whatever ``map_location`` is. ``revise_keys`` holds pairs of a regular
        expression and its replacement, which rename the weights.
        """
        checkpoint = self.plan.checkpoint if "plan" in vars(self) else None
        if self._has_loaded or checkpoint is None or checkpoint.path != filename:
            checkpoint = read_checkpoint(filename)
        if isinstance(checkpoint.content.get("meta"), dict):
            checkpoint.content["meta"].pop("config", None)  # ``resume`` would execute this text.
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint.content)
        _load_checkpoint_to_model(
            self.unwrapped_model, checkpoint.weights, strict, revise_keys=list(revise_keys)
        )
        self._has_loaded = True
        self.logger.info(f"Load checkpoint from {filename}")
        return checkpoint.content

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        """Save a local checkpoint atomically. mmengine 0.10.7 writes the file in place."""
        if "://" in out_dir or kwargs.get("backend_args"):
            super().save_checkpoint(out_dir, filename, *args, **kwargs)
            return
        with write_atomically(Path(out_dir, filename)) as path:
            super().save_checkpoint(str(path.parent), path.name, *args, **kwargs)

    def call_hook(self, fn_name: str, **kwargs: Any) -> None:
        if fn_name == "before_train":
            self._start_run()
        elif fn_name == "before_save_checkpoint":
            self._store_record(kwargs["checkpoint"]["meta"])
        super().call_hook(fn_name, **kwargs)
        if fn_name == "after_train":
            super().call_hook("finalize_run")
            self._log_result()
            if isinstance(self.train_loop, TwoStageTrainLoop):
                self.train_loop.clear_cache()

    def _log_result(self) -> None:
        for line in (*self.result.notes, *(score.format_line() for score in self.result.scores)):
            self.logger.info(line)

    def _start_run(self) -> None:
        """Write the run into its work dir, now that every check has passed."""
        self.run_dir, notes = self.plan.start_run()
        for note in notes:
            self.logger.warning(note)
        if isinstance(self.train_loop, EpochBasedTrainLoop):
            self.update_state(step_unit="epoch", planned_steps=self.max_epochs)
        else:
            self.update_state(step_unit="iteration", planned_steps=self.max_iters)

    def _store_record(self, meta: dict) -> None:
        seconds = time.perf_counter() - self._start_time
        if isinstance(self.train_loop, TwoStageTrainLoop):
            # Otherwise the first run of a comparison would be charged for every shared feature map.
            seconds -= self.train_loop.extractor.shared_seconds
        step_key = "epoch" if self.record.state.step_unit == "epoch" else "iter"
        self.update_state(completed_steps=meta[step_key], training_seconds=seconds)
        meta[META_KEY] = encode_record(self.record)
