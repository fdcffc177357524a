"""Normalises a config for the runner, and formats the copy that a work dir keeps."""

import copy
import os
from collections.abc import Collection
from pathlib import Path

import torch
from mmengine.config import Config, ConfigDict
from mmengine.device import get_device
from mmengine.dist import init_dist, is_distributed

from ..checkpoints import ModelRecord, WorkDir, get_dataset_config, read_checkpoint
from ..checkpoints.migrations import removed_names
from ..checkpoints.work_dir import RUN_CONFIG_FILE, STAGING_DIRECTORY
from ..datasets.builder import is_indexed_dataset
from ..features.reduction import MAX_REDUCTION_IMAGES
from ..utils.errors import UserError
from ..utils.upstream import init_cpu_process_group

# With its scope, since MMPretrain's scripts look it up in mmengine's root registry.
RUNNER_TYPE = "mmpretrain.FineGrainedRunner"
# These describe one invocation on one machine, so a work dir's config omits them.
_INVOCATION_KEYS = ("work_dir", "launcher", "device", "resume", "brief_log")
# Added to a config that inherits from one of MMPretrain's.
_REQUIRED_HOOKS = {
    "checkpoint_match": "CheckpointMatchHook",
    "classifier_check": "ClassifierCheckHook",
    "validation_record": "ValidationRecordHook",
}
_UPSTREAM_HOOKS = (
    "runtime_info",
    "timer",
    "sampler_seed",
    "logger",
    "param_scheduler",
    "checkpoint",
)


def get_default_work_dir(name: str) -> Path:
    """Return the work dir of a run that has none configured."""
    return Path("work_dirs", name)


def get_stage_lengths(train_cfg: dict) -> tuple[int, int]:
    """Return the lengths of stages 1 and 2. Any other loop counts as stage 2 alone."""
    total = train_cfg.get("max_epochs") or train_cfg.get("max_iters") or 0
    stage1_length = min(train_cfg.get("stage1_epochs", 0), total)
    return stage1_length, total - stage1_length


def get_classifier_config(cfg: Config) -> ConfigDict:
    """Return the classifier's config, which test-time augmentation wraps in ``model.module``."""
    return cfg.model.get("module", cfg.model)


def apply_test_time_augmentation(cfg: Config) -> None:
    """Wrap the model in ``tta_model`` and test on ``tta_pipeline``, which default to a flip."""
    dataset = get_dataset_config(cfg, "test") or {}
    *steps, pack = dataset["pipeline"]
    flips = [{"type": "RandomFlip", "prob": probability} for probability in (1.0, 0.0)]
    flip_pipeline = [*steps, {"type": "TestTimeAug", "transforms": [flips, [pack]]}]
    dataset["pipeline"] = cfg.get("tta_pipeline") or flip_pipeline
    wrapper = cfg.get("tta_model") or {"type": "mmpretrain.AverageClsScoreTTA"}
    cfg.model = ConfigDict(**wrapper, module=get_classifier_config(cfg))


def get_seed(cfg: Config | dict) -> int | None:
    """Return ``randomness.seed``, or None if the config sets none."""
    return (cfg.get("randomness") or {}).get("seed")


def get_reduction_options(cfg: Config) -> dict[str, int]:
    """Return the arguments by which ``FeatureExtractor`` samples images for a channel reduction."""
    hook = (cfg.get("default_hooks") or {}).get("fit_reduction") or {}
    return {
        "reduction_image_count": hook.get("max_images", MAX_REDUCTION_IMAGES),
        "seed": get_seed(cfg) or 0,
    }


def find_owning_work_dir(cfg: Config) -> Path | None:
    """Return the work dir whose ``config.py`` this is, even if it was moved, or else None."""
    path = Path(cfg.filename or "")
    if path.name != RUN_CONFIG_FILE:
        return None
    run = WorkDir(path.parent)
    if not (run.has_manifest or (run.has_run and removed_names.read_stock_runner_dump(path))):
        return None
    return path.parent.parent if path.absolute().parent.name == STAGING_DIRECTORY else path.parent


def upgrade_work_dir_config(cfg: Config) -> None:
    """Migrate ``cfg`` in place, if it is the ``config.py`` of a work dir."""
    directory = find_owning_work_dir(cfg)
    if directory is None:
        return

    def read_record() -> ModelRecord | None:
        try:
            return read_checkpoint(directory).record
        except UserError:  # The run stopped before its first checkpoint.
            return None

    removed_names.upgrade_run_config(cfg, read_record)


def normalize_config(cfg: Config, overrides: Collection[str] = ()) -> Config:
    """Return a copy of ``cfg`` as the runner takes it, and start any launcher's process group.

    Args:
        cfg: A loaded config.
        overrides: The config keys that the caller set explicitly.
    """
    cfg = copy.deepcopy(cfg)
    cfg.work_dir = _resolve_work_dir(cfg)
    _select_test_split(cfg, overrides)
    if cfg.get("data_preprocessor"):
        cfg.model.setdefault("data_preprocessor", cfg.data_preprocessor)
    _normalize_hooks(cfg)
    _init_process_group(cfg)
    return cfg


def _resolve_work_dir(cfg: Config) -> str:
    """A work dir's config refers to the directory that holds it, unless the user set another."""
    directory = find_owning_work_dir(cfg)
    if directory is None:
        return cfg.work_dir
    path = Path(str(cfg.filename))
    dumped = (removed_names.read_stock_runner_dump(path) or {}).get("work_dir")
    implicit = [Path(name) for name in (get_default_work_dir(path.stem), dumped) if name]
    is_explicit = cfg.get("work_dir") and Path(cfg.work_dir) not in implicit
    return cfg.work_dir if is_explicit else str(directory)


def _select_test_split(cfg: Config, overrides: Collection[str]) -> None:
    """Replace the ``split='val'`` that a test dataset inherits from MMPretrain's ImageNet configs.

    mmengine marks what is inherited from another package with ``_scope_``. The mark is removed, so
    that the work dir's config keeps the split that this run used.
    """
    dataset = get_dataset_config(cfg, "test")
    is_inherited = is_indexed_dataset(dataset) and dataset.pop("_scope_", None)
    is_override = "test_dataloader.dataset.split" in overrides
    if is_inherited and not is_override and dataset.get("split", "val") == "val":
        dataset.split = "test"


def _normalize_hooks(cfg: Config) -> None:
    hooks = dict(cfg.get("default_hooks") or {})
    configured = [*hooks.values(), *(cfg.get("custom_hooks") or ())]
    types = {str(hook.get("type")).removeprefix("mmpretrain.") for hook in configured if hook}
    for name, hook_type in _REQUIRED_HOOKS.items():
        if hook_type not in types:
            hooks.setdefault(name, {"type": f"mmpretrain.{hook_type}"})
    checkpoint = hooks.setdefault("checkpoint", {"type": "CheckpointHook", "interval": 1}) or {}
    is_local = "://" not in (checkpoint.get("out_dir") or "")
    if checkpoint.get("type") == "CheckpointHook" and is_local:
        upstream_defaults = {"max_keep_ckpts": -1, "interval": -1}
        hooks["checkpoint"] = {**upstream_defaults, **checkpoint, "type": "SafeCheckpointHook"}
    # mmengine accepts None only for its own hooks.
    cfg.default_hooks = {
        name: hook for name, hook in hooks.items() if hook or name in _UPSTREAM_HOOKS
    }


def _init_process_group(cfg: Config) -> None:
    # Under torchrun with no launcher, each process would train independently.
    if cfg.get("launcher") in (None, "none"):
        cfg.launcher = "pytorch" if "TORCHELASTIC_RUN_ID" in os.environ else "none"
    if cfg.launcher == "pytorch" and "RANK" not in os.environ:
        raise UserError(
            "`launcher` pytorch needs torchrun: use tools/dist_train.sh or dist_test.sh"
        )
    if cfg.launcher == "pytorch" and (cfg.get("device") or get_device()) == "cpu":
        init_cpu_process_group()
    elif cfg.launcher != "none" and not is_distributed():
        dist_cfg = dict((cfg.get("env_cfg") or {}).get("dist_cfg", {}))
        if dist_cfg.get("backend", "nccl") == "nccl" and not torch.distributed.is_nccl_available():
            dist_cfg["backend"] = "gloo"  # Windows has no NCCL.
        init_dist(cfg.launcher, **dist_cfg)


def get_checkpoint_work_dir(cfg: Config) -> WorkDir:
    """Return the directory of the checkpoints: ``work_dir``, unless their hook has ``out_dir``."""
    hook = cfg.default_hooks.get("checkpoint") or {}
    directory = Path(cfg.work_dir).expanduser()
    out_dir = hook.get("out_dir")
    if out_dir and "://" not in out_dir and Path(out_dir).resolve() != directory.resolve():
        directory = Path(out_dir, directory.absolute().name)
    default_template = "epoch_{}.pth" if hook.get("by_epoch", True) else "iter_{}.pth"
    return WorkDir(directory, hook.get("filename_tmpl") or default_template)


def format_run_config(cfg: Config) -> str:
    """Return the text of a work dir's ``config.py``."""
    kept = {key: value for key, value in cfg.to_dict().items() if key not in _INVOCATION_KEYS}
    if cfg.get("resume"):
        kept["load_from"] = None
    if kept.get("precision") == "mixed":
        del kept["precision"]
    return Config(kept).pretty_text
