"""Builds and validates the config of each run, before the first run starts."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine.config import Config, ConfigDict
from mmengine.registry import DefaultScope
from mmpretrain import registry

from ...apis.config import apply_options, get_dataset_configs, load_config
from ...checkpoints import WorkDir
from ...checkpoints.model_directory import WEIGHTS_FILE, is_model_directory
from ...datasets.base import get_class_names, get_data_name, get_image_records
from ...datasets.custom.own_images import detect_benchmark, read_image_table
from ...engine.config import get_stage_lengths
from ...engine.config_keys import require_matching_custom_keys
from ...engine.data import build_training_datasets, set_class_count, validate_datasets
from ...engine.fast_path import FastPath
from ...evaluation.multi_label import is_multi_label_dataset
from ...features import compute_fingerprint
from ...images.identity import compute_short_digest
from ...models.backbones.pretrained import skip_pretrained_weights
from ...utils.devices import get_frozen_dtype
from ...utils.errors import UserError
from ...utils.registry import flatten_config, get_registered_class
from ...version import __version__
from .study import StudyRow

_DATASET_TYPES = {"cub": "CUB200", "cars": "Cars196", "aircraft": "Aircraft100", None: "OwnImages"}
_DEFAULT_HOLDOUT = 0.2
# The DAKB paper crops Aircraft to 448 px from a short side of 512.
_AIRCRAFT_RESIZE_RATIO = 512 / 448
_REGISTRIES = (
    registry.MODELS,
    registry.DATASETS,
    registry.TRANSFORMS,
    registry.HOOKS,
    registry.LOOPS,
    registry.OPTIMIZERS,
)
_WEIGHT_SOURCE_KEYS = ("load_from", "checkpoint_path", "init_cfg.checkpoint", "pretrained")
_STAGE_1_KEYS = ("train_cfg.stage1_optimizer", "train_cfg.direct_fit")
# Saving after every epoch would take longer than an epoch of stage 1.
_CHECKPOINT_OPTIONS = {
    "default_hooks.checkpoint.interval": 5,
    "default_hooks.checkpoint.max_keep_ckpts": 1,
}


@dataclass
class ComparisonSettings:
    """Holds the options of ``dakb compare``. ``options`` and ``image_size`` override a row's."""

    seed_count: int = 1
    image_size: int | None = None
    holdout: float | None = None
    label_column: str | None = None
    amp: bool = False
    keep_features: bool = False
    force: bool = False
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class ComparisonData:
    """Identifies a dataset, and the split of it on which the models are evaluated."""

    root: Path
    benchmark: str | None
    evaluation_split: str
    holdout: float
    label_column: str | None = None

    @property
    def name(self) -> str:
        return get_data_name(self.root)


def resolve_data(
    data_root: str | Path, holdout: float | None, label_column: str | None = None
) -> ComparisonData:
    """Detect the dataset at ``data_root``, and choose its evaluation split.

    Args:
        data_root: A benchmark, a directory of images or an annotation table.
        holdout: The fraction of training images to hold out. It leaves the test split unused.
        label_column: The column that holds the labels.

    Returns:
        The dataset, evaluated on ``'test'`` if it has one and ``holdout`` is unset, else ``'val'``.
    """
    root = Path(data_root).expanduser().resolve()
    splits = read_image_table(root, label_column).splits
    benchmark = detect_benchmark(root)
    if splits.get("test") and not holdout:
        return ComparisonData(root, benchmark, "test", 0.0, label_column)
    return ComparisonData(root, benchmark, "val", holdout or _DEFAULT_HOLDOUT, label_column)


def replace_datasets(cfg: Config, data: ComparisonData, seed: int) -> None:
    """Point every dataset of ``cfg`` at ``data``, keeping its pipeline.

    Args:
        cfg: The config, which is modified in place.
        data: The dataset to use.
        seed: The seed of the hold-out split.
    """
    cfg.model.head.num_classes = None
    for split, dataset in get_dataset_configs(cfg).items():
        pipeline = [step for step in dataset.pipeline if step["type"] != "CropBottom"]
        if data.benchmark == "aircraft":
            _apply_aircraft_protocol(pipeline)
        extra_kwargs = {"decoding": dataset["decoding"]} if "decoding" in dataset else {}
        if data.label_column and not data.benchmark:
            extra_kwargs["label_column"] = data.label_column
        dataset.clear()
        dataset.update(
            type=_DATASET_TYPES[data.benchmark],
            data_root=str(data.root),
            split="train" if split == "train" else data.evaluation_split,
            holdout=data.holdout,
            holdout_seed=seed,
            pipeline=pipeline,
            **extra_kwargs,
        )


def _apply_aircraft_protocol(pipeline: list[ConfigDict]) -> None:
    pipeline.insert(1, ConfigDict(type="CropBottom", pixels=20))
    steps = {step["type"]: step for step in pipeline}
    resize = steps.get("ResizeEdge")
    crop = steps.get("CenterCrop")
    if resize and crop and resize.scale == crop.crop_size:
        resize.scale = round(resize.scale * _AIRCRAFT_RESIZE_RATIO)


def build_row_config(
    row: StudyRow,
    data: ComparisonData,
    seed: int,
    settings: ComparisonSettings,
    runs_directory: Path,
) -> Config:
    """Build the config of one run, and validate its data.

    Args:
        row: The model to train.
        data: The dataset to train and evaluate on.
        seed: The seed of the training and of the hold-out split.
        settings: The command's options.
        runs_directory: The parent of the run's work dir.

    Returns:
        The config. The name of its work dir holds a hash of everything that affects the result.
    """
    cfg = load_config(row.config, image_size=settings.image_size or row.image_size)
    if not cfg.get("train_dataloader") or not cfg.get("test_dataloader"):
        raise UserError(f"{row.config} needs a train_dataloader and a test_dataloader")
    replace_datasets(cfg, data, seed)
    for options in (_CHECKPOINT_OPTIONS, row.options, settings.options, {"randomness.seed": seed}):
        apply_options(cfg, options)
    # Evaluate once, after the last epoch, through the validation loop.
    cfg.val_dataloader = cfg.test_dataloader
    cfg.val_cfg = {}
    cfg.val_evaluator = [{"type": "Accuracy"}]
    cfg.test_dataloader = cfg.test_cfg = cfg.test_evaluator = None
    if settings.amp:
        cfg.precision = "mixed"
    stage1_epochs, stage2_epochs = get_stage_lengths(cfg.train_cfg)
    cfg.train_cfg.val_begin = stage1_epochs + stage2_epochs + 1
    # The ridge fit has no learning rate, so no baseline suffers from one tuned for another head.
    overrides_stage1 = any(key.startswith(_STAGE_1_KEYS) for key in row.options | settings.options)
    if stage1_epochs and not stage2_epochs and not overrides_stage1:
        cfg.train_cfg.direct_fit = True

    with _set_default_scope(cfg):
        datasets = build_training_datasets(cfg, ())
    if is_multi_label_dataset(datasets["val"]):
        raise UserError(f"{data.root} is multi-label, and a comparison needs one label per image")
    set_class_count(cfg, len(get_class_names(datasets["train"])))
    validate_datasets(datasets, cfg.model)
    if len(datasets["val"]) < 2:
        raise UserError(f"{data.root} has 1 evaluation image, and a confidence interval needs 2")
    cfg.work_dir = str(runs_directory / f"{row.config.stem}_{_hash_run(cfg, datasets)}")
    return cfg


def require_buildable(cfg: Config) -> None:
    """Raise ``UserError`` unless the model of ``cfg`` builds and matches its optimiser config."""
    with _set_default_scope(cfg), skip_pretrained_weights():
        model = registry.MODELS.build(cfg.model)
    require_matching_custom_keys(cfg.optim_wrapper, dict(model.named_parameters()))


def _set_default_scope(cfg: Config) -> AbstractContextManager:
    return DefaultScope.overwrite_default_scope(cfg.get("default_scope", "mmpretrain"))


def _find_weights_file(source: Path) -> Path:
    if is_model_directory(source):
        return source / WEIGHTS_FILE
    return WorkDir(source).find_active_checkpoint() if source.is_dir() else source


def _hash_run(cfg: Config, datasets: dict[str, Any]) -> str:
    ignored_keys = ("work_dir", "log_level", "device")
    content = {key: value for key, value in cfg.to_dict().items() if key not in ignored_keys}
    samples = [
        [(sample.identity.digest, sample.label) for sample in get_image_records(dataset)]
        for dataset in datasets.values()
    ]
    # The config does not reflect an edit to a module's code, or to a weights file that it names.
    classes = []
    weight_digests = []
    for key, value in flatten_config(content):
        if key.endswith(".type"):
            classes += [get_registered_class(value, candidate) for candidate in _REGISTRIES]
        if key.endswith(_WEIGHT_SOURCE_KEYS) and isinstance(value, str):
            weights_file = _find_weights_file(Path(value).expanduser())
            if weights_file.is_file():
                weight_digests.append(compute_short_digest(weights_file.read_bytes()))
    fast_path = FastPath.from_config(cfg)
    frozen_dtype = get_frozen_dtype(fast_path.device, cfg.get("precision", "auto"))
    numerics = (fast_path.device.type, fast_path.training_dtype, frozen_dtype)
    return compute_fingerprint(__version__, content, samples, classes, weight_digests, numerics)[
        :10
    ]
