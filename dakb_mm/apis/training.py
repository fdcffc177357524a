"""Trains and tests a config."""

import copy
import time
import uuid
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmpretrain.registry import RUNNERS

from ..checkpoints import ModelRecord, TrainingState
from ..checkpoints.model_directory import MODEL_FILES, WEIGHTS_FILE, serialize_work_dir_model
from ..datasets.base import get_image_records
from ..datasets.custom.own_images import OwnImages
from ..engine import FineGrainedRunner
from ..engine.config import RUNNER_TYPE, get_stage_lengths, normalize_config
from ..engine.data import describe_datasets
from ..engine.fast_path import FastPath
from ..engine.plan import RunPlan, RunResult, plan_test, plan_training
from ..evaluation.functional.score import compute_metrics
from ..evaluation.scoring import get_label_indices, score_dataset
from ..features.cache import get_cache_directory
from ..fit import map_blocks
from ..models import contract
from ..utils.errors import UserError
from .closed_form import fit_model
from .finalization import finalize_model
from .model import build_pretrained_extractor, merge_weights


def train(
    cfg: Config,
    *,
    resume: bool | str = False,
    launcher: str | None = None,
    hooks: Sequence[Hook] = (),
    overrides: Collection[str] = (),
    always_use_runner: bool = True,
) -> RunResult:
    """Train a config.

    Args:
        cfg: From ``load_config``. It is left unchanged.
        resume: True continues from the work dir's newest checkpoint, and a path from that one.
        launcher: mmengine's, for several processes. torchrun is recognised without it.
        hooks: Further hooks for this call, which stay out of the stored config.
        overrides: The config keys that the caller set explicitly. Each must have an effect.
        always_use_runner: False builds no runner for a config that is only a closed-form fit of
            ``OwnImages``. That starts faster, and writes a model directory in place of a ``.pth``.

    Returns:
        The model's file, its scores and its diagnostics.
    """
    cfg = copy.deepcopy(cfg)
    cfg.launcher = launcher
    if resume:
        cfg.resume = True
        cfg.load_from = None if resume is True else str(resume)
    _start_new_logger()
    plan = plan_training(normalize_config(cfg, overrides), overrides)
    with closing(plan.resources):
        if not (always_use_runner or hooks or _needs_runner(plan)):
            return _train_without_runner(plan)
        runner = build_runner(plan, hooks)
        runner.train()
    return runner.result


def evaluate(
    cfg: Config,
    checkpoint: str | Path,
    *,
    launcher: str | None = None,
    hooks: Sequence[Hook] = (),
    overrides: Collection[str] = (),
) -> RunResult:
    """Score a checkpoint, or a work dir's model, on the config's test data.

    The other arguments and the result are as for ``train``.
    """
    cfg = copy.deepcopy(cfg)
    cfg.update(launcher=launcher, load_from=str(checkpoint), resume=False)
    _start_new_logger()
    plan = plan_test(normalize_config(cfg, overrides), overrides)
    plan.cfg.work_dir = str(Path(plan.cfg.work_dir) / "test")
    runner = build_runner(plan, hooks)
    runner.test()
    return runner.result


def _start_new_logger() -> None:
    """Without this, a run's first lines would go to the log of the previous run."""
    MMLogger.get_instance(uuid.uuid4().hex, logger_name="mmengine")


def _get_runner_class(cfg: Config) -> type[FineGrainedRunner]:
    cls = RUNNERS.get(cfg.get("runner_type", RUNNER_TYPE))
    if not (cls and issubclass(cls, FineGrainedRunner)):
        raise UserError(
            "runner_type must name a subclass of FineGrainedRunner: change or remove it"
        )
    return cls


def build_runner(plan: RunPlan, hooks: Sequence[Hook] = ()) -> FineGrainedRunner:
    """Build the runner that the planned config names, and register ``hooks`` with it."""
    runner = _get_runner_class(plan.cfg).from_plan(plan)
    for hook in hooks:
        runner.register_hook(hook)
    return runner


def _needs_runner(plan: RunPlan) -> bool:
    cfg = plan.cfg
    stage1_length, stage2_length = get_stage_lengths(cfg.train_cfg)
    is_closed_form_only = cfg.train_cfg.get("direct_fit") and stage1_length and not stage2_length
    has_custom_data = all(isinstance(dataset, OwnImages) for dataset in plan.datasets.values())
    uses_runner_features = (
        cfg.launcher != "none"
        or cfg.get("custom_hooks")
        or cfg.get("compile")
        or _get_runner_class(cfg) is not FineGrainedRunner
    )
    loads_weights = plan.checkpoint or plan.record.metadata.images.inherited
    return bool(
        uses_runner_features or loads_weights or not (is_closed_form_only and has_custom_data)
    )


def _train_without_runner(plan: RunPlan) -> RunResult:
    start_time = time.perf_counter()
    cfg = plan.cfg
    work_dir = plan.work_dir
    work_dir.require_no_foreign_files(MODEL_FILES)
    print(describe_datasets(plan.datasets))
    cache_directory = None
    if cfg.train_cfg.get("cache", True):
        cache_directory = get_cache_directory(work_dir.directory, cfg.train_cfg.get("cache_dir"))
    precision = cfg.get("precision", "auto")
    extractor = build_pretrained_extractor(cfg, cfg.get("device"), precision, cache_directory)
    frozen_precision = contract.get_frozen_precision(extractor.model)
    print(FastPath.from_config(cfg).describe(frozen_precision), flush=True)

    metadata = replace(plan.record.metadata, model_config=extractor.metadata.model_config)
    fit = fit_model(extractor, metadata)
    scores = list(fit.evaluation.scores)
    for split, dataset in plan.datasets.items():
        if split != "train":
            images = get_image_records(dataset)
            embeddings = extractor.extract_embeddings(images, f"Reading the {split} images")
            logits = map_blocks(fit.classifier, embeddings)
            metrics = compute_metrics(logits, get_label_indices(metadata, dataset))
            scores.append(score_dataset(metadata, dataset, split, metrics))
    epoch_count = get_stage_lengths(cfg.train_cfg)[0]
    seconds = time.perf_counter() - start_time
    state = TrainingState(epoch_count, epoch_count, stage=1, training_seconds=seconds)
    run_dir, notes = plan.start_run()

    def write_model(record: ModelRecord) -> None:
        weights = merge_weights(extractor.model, fit.classifier)
        fingerprint = extractor.backbone_fingerprint
        files = serialize_work_dir_model(record, weights, work_dir.directory, fingerprint)
        run_dir.write_model_files(files)

    record = ModelRecord(metadata, state, replace(fit.evaluation, scores=scores))
    result = finalize_model(record, work_dir, run_dir, WEIGHTS_FILE, write_model, notes)
    extractor.clear_cache(keep_embeddings=True)
    return result
