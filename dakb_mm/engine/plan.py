"""Plans a training run or a test, and reports every mistake before a runner writes anything."""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import all_gather_object, barrier, is_main_process
from mmengine.registry import DefaultScope

from ..checkpoints import (
    TRAINING_CONFIG_KEYS,
    Checkpoint,
    EvaluationResult,
    ModelMetadata,
    ModelRecord,
    WorkDir,
    get_dataset_config,
    read_checkpoint,
)
from ..checkpoints.schema import format_split_file
from ..checkpoints.work_dir import RUN_CONFIG_FILE, SPLIT_FILE
from ..datasets.base import IndexedDataset, get_class_names, get_data_name
from ..datasets.builder import build_dataset, resolve_dataset_defaults
from ..evaluation.functional.score import Score
from ..models.config import resolve_defaults
from ..utils.errors import UserError
from ..utils.registry import flatten_config, to_serializable
from . import data
from .class_weights import resolve_weighted_prior
from .config import (
    apply_test_time_augmentation,
    find_owning_work_dir,
    format_run_config,
    get_checkpoint_work_dir,
    get_classifier_config,
    get_default_work_dir,
    get_stage_lengths,
)
from .fast_path import FastPath
from .policy import RunContext, reconcile_config, require_effective_overrides


@dataclass(frozen=True)
class RunResult:
    """The outcome of training or testing.

    Attributes:
        checkpoint: The model's file, if one was saved.
        scores: The out-of-fold, validation and test scores that exist, in that order.
        notes: Diagnostics to show beside the scores.
    """

    checkpoint: str | None
    scores: Sequence[Score]
    notes: Sequence[str] = ()


@dataclass
class RunPlan:
    """A run whose config, checkpoint, data and work dir are consistent.

    Attributes:
        cfg: The config, reconciled with the checkpoint.
        is_training: False for a test.
        work_dir: Where the checkpoints go.
        checkpoint: The checkpoint to load, which is read only once.
        restores_checkpoint: True for testing and resuming, and False for ``load_from`` alone.
        finished_checkpoint: The final model, if this resumes a run that has nothing left to do.
        unlisted_model: A finished model that the work dir's manifest does not list yet.
        datasets: The built datasets, by split.
        record: Of the model under test, or of the run at its start.
        resources: Closing this unlocks the work dir.
    """

    cfg: Config
    is_training: bool
    work_dir: WorkDir
    checkpoint: Checkpoint | None = None
    restores_checkpoint: bool = False
    finished_checkpoint: Checkpoint | None = None
    unlisted_model: Path | None = None
    datasets: dict[str, Any] = field(default_factory=dict)
    record: ModelRecord = field(default_factory=ModelRecord)
    resources: ExitStack = field(default_factory=ExitStack)

    @property
    def is_resuming(self) -> bool:
        return self.is_training and self.restores_checkpoint

    @property
    def stored_record(self) -> ModelRecord | None:
        """The record of the tested or resumed checkpoint, if this package trained it."""
        if self.checkpoint and self.restores_checkpoint:
            return self.checkpoint.package_record
        return None

    @property
    def is_restart(self) -> bool:
        """Whether this adds a stage 2 to a finished closed-form fit, which held out no image."""
        stored = self.stored_record
        if not (self.is_training and stored and stored.state.is_finished):
            return False
        is_longer = sum(get_stage_lengths(self.cfg.train_cfg)) > stored.state.planned_steps
        is_closed_form = bool(stored.evaluation.cross_validation)
        return is_closed_form and is_longer and not stored.metadata.images.inherited

    def start_run(self) -> tuple[WorkDir, list[str]]:
        """Write the run's config and hold-out into the work dir. Every rank must call this.

        Returns:
            The directory that the run writes to, and a note if an unfinished run was archived.
        """
        notes = []
        if is_main_process():
            if self.unlisted_model:
                self.work_dir.mark_finished(self.unlisted_model)
            resumed = Path(self.checkpoint.path) if self.checkpoint and self.is_resuming else None
            run, archive = self.work_dir.start_run(
                resumed if resumed and resumed.is_file() else None
            )
            run.write_text_file(RUN_CONFIG_FILE, format_run_config(self.cfg))
            if self.has_holdout:
                run.write_text_file(SPLIT_FILE, format_split_file(self.record.metadata.images))
            if archive:
                notes.append(f"Moved the earlier, unfinished run to {archive}.")
        barrier()
        return self.work_dir.staging if self.work_dir.finished_model else self.work_dir, notes

    @property
    def has_holdout(self) -> bool:
        """Whether the validation dataset is configured with a hold-out."""
        dataset = self.datasets.get("val")
        return isinstance(dataset, IndexedDataset) and bool(dataset.holdout)


def resolve_training_config(cfg: Config) -> dict[str, Any]:
    """Return the sections of ``cfg`` that a checkpoint stores, as plain data with defaults."""
    return resolve_dataset_defaults(
        {key: to_serializable(cfg.get(key)) for key in TRAINING_CONFIG_KEYS}
    )


def plan_test(cfg: Config, overrides: Collection[str] = ()) -> RunPlan:
    """Plan a test of ``cfg.load_from``.

    Args:
        cfg: From ``normalize_config``. It is changed in place.
        overrides: The config keys that the caller set explicitly.
    """
    with _create_plan(cfg, is_training=False) as plan:
        if cfg.get("load_from"):
            plan.checkpoint = read_checkpoint(cfg.load_from)
            plan.restores_checkpoint = True
            plan.record = plan.checkpoint.record or plan.record
        metadata = plan.record.metadata
        if plan.checkpoint and plan.stored_record:
            reconcile_config(
                RunContext(cfg, overrides, is_test=True), metadata, plan.checkpoint.path
            )
        if not cfg.get("test_dataloader"):
            raise UserError("the config has no test_dataloader: add one")
        if cfg.get("tta"):  # Only now does the config hold the checkpoint's pipeline.
            apply_test_time_augmentation(cfg)
        seen = metadata.images.relocate(data.get_data_root(cfg, "test")).seen
        dataset = build_dataset(cfg.test_dataloader.dataset, seen, metadata.classes)
        if metadata.classes and get_class_names(dataset) not in ((), metadata.classes):
            raise UserError(
                "the checkpoint's classes are not this dataset's, in name or order: "
                "give the `data_root` that it was trained on"
            )
        _attach_datasets(plan, {"test": dataset})
    return plan


def plan_validation(cfg: Config) -> RunPlan:
    """Plan a test of ``cfg.load_from`` on the validation dataset. ``cfg`` is changed in place."""
    test_loader = cfg.get("test_dataloader")
    cfg.test_dataloader = cfg.val_dataloader
    cfg.pop("tta", None)  # A test-time augmentation wrapper has no validation step.
    plan = plan_test(cfg)
    plan.datasets = {"val": plan.datasets["test"]}
    cfg.test_dataloader = test_loader
    return plan


def plan_training(cfg: Config, overrides: Collection[str] = ()) -> RunPlan:
    """Plan a training run, and lock its work dir until ``plan.resources`` is closed.

    Args:
        cfg: From ``normalize_config``. It is changed in place.
        overrides: The config keys that the caller set explicitly.
    """
    with _create_plan(cfg, is_training=True) as plan:
        if not cfg.get("train_dataloader"):
            raise UserError("the config has no train_dataloader: add one")
        # A new directory is created last, so that a mistake leaves none behind.
        is_new_directory = all(all_gather_object(not plan.work_dir.directory.is_dir()))
        if not is_new_directory:
            _lock_work_dir(plan)
        _read_initial_checkpoint(plan)
        active = _read_active_checkpoint(plan)
        _detect_finished_run(plan, active)
        _reconcile_resumed_run(plan, overrides)
        _build_initial_record(plan)
        has_val_split = data.has_split(plan.datasets["train"], "val")
        require_effective_overrides(RunContext(cfg, overrides, has_val_split=has_val_split))
        _require_validation_for_save_best(plan)
        if plan.is_resuming and plan.checkpoint and plan.checkpoint.record:
            _continue_record(plan, plan.checkpoint.record)
        elif active and active.record:
            _require_same_data_in_default_work_dir(plan, active.record.metadata)
        if is_new_directory:
            _lock_work_dir(plan)
    return plan


@contextmanager
def _create_plan(cfg: Config, is_training: bool) -> Iterator[RunPlan]:
    """Yield an empty plan in the config's registry scope, and release its resources on an error."""
    FastPath.from_config(cfg)  # Rejects a device or a precision that this machine lacks.
    plan = RunPlan(cfg, is_training, get_checkpoint_work_dir(cfg))
    scope = DefaultScope.overwrite_default_scope(cfg.get("default_scope", "mmpretrain"))
    with ExitStack() as on_error, scope:
        on_error.push(plan.resources)
        yield plan
        on_error.pop_all()


def _lock_work_dir(plan: RunPlan) -> None:
    if is_main_process():
        plan.resources.enter_context(plan.work_dir.lock())
        plan.work_dir.promote_staged_run()  # Completes a promotion that was interrupted.
        plan.work_dir.require_no_foreign_files()
    barrier()


def _read_initial_checkpoint(plan: RunPlan) -> None:
    cfg = plan.cfg
    source = cfg.get("load_from")
    if cfg.get("resume") and (not source or Path(source).is_dir()):
        source = (WorkDir(source) if source else plan.work_dir).find_resume_checkpoint()
        if source is None and cfg.get("load_from"):
            raise UserError(f"{cfg.load_from} holds no checkpoint to resume from")
    if source:
        plan.checkpoint = read_checkpoint(source)
        plan.restores_checkpoint = bool(cfg.get("resume"))


def _read_active_checkpoint(plan: RunPlan) -> Checkpoint | None:
    try:
        path = plan.work_dir.find_active_checkpoint()
        if plan.checkpoint and Path(plan.checkpoint.path).resolve() == path.resolve():
            return plan.checkpoint
        return read_checkpoint(path)
    except UserError:  # There is none, or it is damaged and about to be replaced.
        return None


def _detect_finished_run(plan: RunPlan, active: Checkpoint | None) -> None:
    work_dir = plan.work_dir
    state = active.record.state if active and active.record else None
    if active and state and state.is_finished and not work_dir.has_manifest:
        plan.unlisted_model = Path(active.path)
    if not (plan.checkpoint and plan.is_resuming):
        return
    last_paths = [work_dir.finished_model, *work_dir.list_checkpoints()[-1:]]
    resumes_last = Path(plan.checkpoint.path).resolve() in [
        path.resolve() for path in last_paths if path
    ]
    is_finished = bool(work_dir.finished_model or plan.unlisted_model)
    length = sum(get_stage_lengths(plan.cfg.train_cfg))
    if state and is_finished and resumes_last and length <= state.planned_steps:
        plan.finished_checkpoint = active
    elif "optimizer" not in plan.checkpoint.content and not plan.is_restart:
        raise UserError(
            f"{plan.checkpoint.path} holds no optimiser state to resume: give an epoch_N.pth, or "
            "start from its weights with load_from=FILE"
        )


def _reconcile_resumed_run(plan: RunPlan, overrides: Collection[str]) -> None:
    stored = plan.stored_record
    if not plan.checkpoint or not stored:
        return
    run = RunContext(
        plan.cfg,
        overrides,
        stored.state,
        is_work_dir_config=find_owning_work_dir(plan.cfg) is not None,
        is_restart=plan.is_restart,
    )
    if reconcile_config(run, stored.metadata, plan.checkpoint.path):
        plan.checkpoint.content.pop("optimizer", None)
    if run.is_restart:  # The fit is repeated from the cached embeddings, without the hold-out.
        plan.checkpoint = None
        plan.restores_checkpoint = False
        plan.cfg.update(resume=False, load_from=None)


def _build_initial_record(plan: RunPlan) -> None:
    cfg = plan.cfg
    root = data.get_data_root(cfg, "train")
    sources = filter(None, (plan.checkpoint, *_read_pretrained_checkpoints(cfg)))
    records = filter(None, (source.package_record for source in sources))
    ancestors = [record.metadata.images.relocate(root) for record in records]
    inherited = [image for images in ancestors for image in images.seen]
    _attach_datasets(plan, data.build_training_datasets(cfg, inherited))

    images = data.list_training_images(cfg, plan.datasets)
    is_complete = all(item.is_complete for item in (images, *ancestors))
    metadata = ModelMetadata(
        resolve_defaults(cfg.model),
        resolve_training_config(cfg),
        get_class_names(plan.datasets["train"]),
    )
    metadata = metadata.replace_images(
        replace(images, inherited=inherited, is_complete=is_complete)
    )
    plan.record = ModelRecord(metadata)
    if cfg.train_cfg.get("direct_fit") and metadata.class_sizes:
        # Reject an invalid prior before the embeddings are extracted.
        resolve_weighted_prior(metadata)


def _read_pretrained_checkpoints(cfg: Config) -> Iterator[Checkpoint]:
    """Yield the local checkpoints that initialise a submodule, which may have seen our images."""
    for key, value in flatten_config(cfg.model):
        is_source = key.endswith(("init_cfg.checkpoint", "pretrained")) and isinstance(value, str)
        if is_source and Path(value).is_file():
            yield read_checkpoint(value)


def _attach_datasets(plan: RunPlan, datasets: dict[str, Any]) -> None:
    plan.datasets = datasets
    classes = get_class_names(next(iter(datasets.values())))
    data.set_class_count(plan.cfg, len(classes))
    if plan.is_resuming and plan.stored_record:
        data.require_same_classes(plan.stored_record.metadata, classes)
    # A stock dataset may be as large as ImageNet, so only a DataCheckHook validates one.
    ours = {split: item for split, item in datasets.items() if isinstance(item, IndexedDataset)}
    data.validate_datasets(ours, get_classifier_config(plan.cfg))


def _require_validation_for_save_best(plan: RunPlan) -> None:
    if not (plan.cfg.default_hooks.get("checkpoint") or {}).get("save_best"):
        return
    dataset = plan.datasets.get("val")
    if dataset is None:
        raise UserError("save_best needs validation images: set `holdout` to 0.1")
    if isinstance(dataset, IndexedDataset) and dataset.split == "test":
        raise UserError("save_best would choose an epoch on the test split: set `holdout` to 0.1")


def _continue_record(plan: RunPlan, stored: ModelRecord) -> None:
    metadata = plan.record.metadata
    stored_images = stored.metadata.images.relocate(Path(metadata.images.root))
    data.require_same_training_images(stored_images, metadata.images)
    images = replace(metadata.images, inherited=stored_images.inherited)
    # Only the result of a closed-form fit stays valid until the run ends.
    evaluation = stored.evaluation if stored.evaluation.cross_validation else EvaluationResult()
    plan.record = ModelRecord(
        replace(metadata, images=images),
        replace(stored.state, is_finished=False),
        replace(evaluation, scores=()),
    )
    if plan.finished_checkpoint:
        # A finished run is only scored again, and not even a log may change its work dir.
        plan.cfg.work_dir = plan.resources.enter_context(tempfile.TemporaryDirectory())


def _require_same_data_in_default_work_dir(plan: RunPlan, earlier: ModelMetadata) -> None:
    """Refuse to replace a model of different data, unless the user chose the work dir."""
    cfg = plan.cfg
    root = (get_dataset_config(cfg, "train") or {}).get("data_root")
    defaults = [find_owning_work_dir(cfg), get_default_work_dir(Path(cfg.filename or "").stem)]
    if root:
        defaults.append(get_default_work_dir(get_data_name(root)))
    is_default = Path(cfg.work_dir).resolve() in [path.resolve() for path in defaults if path]
    if is_default and data.is_different_data(earlier, plan.record.metadata):
        raise UserError(
            f"{plan.work_dir.directory} holds a model of other data "
            f"({earlier.images.root or 'see its config'}): give this run a `work_dir` of its own"
        )
