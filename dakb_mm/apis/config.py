"""Loads a config, and applies a caller's changes to it."""

import copy
from pathlib import Path
from typing import Any

from mmengine.config import Config, ConfigDict

from ..checkpoints import get_dataset_config
from ..datasets.base import get_data_name
from ..datasets.builder import is_indexed_dataset
from ..datasets.custom.own_images import OwnImages
from ..datasets.transforms import remove_flips, set_image_size
from ..engine.config import get_default_work_dir, upgrade_work_dir_config
from ..engine.config_keys import require_known_keys
from ..images import SPLITS
from ..utils.errors import UserError

_FINE_TUNING_HOLDOUT = 0.2


def get_config_directory() -> Path:
    """Return the shipped configs' directory: in the installed package, or beside it in a clone."""
    package = Path(__file__).parent.parent
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def list_shipped_configs(subdirectory: str = "") -> dict[str, Path]:
    """Return the path of each shipped config, by name."""
    paths = sorted((get_config_directory() / subdirectory).glob("*.py"))
    return {path.stem: path for path in paths}


def load_config(
    config: str | Path,
    *,
    data_root: str | Path | None = None,
    work_dir: str | Path | None = None,
    image_size: int | None = None,
    holdout: float | None = None,
    label_column: str | None = None,
    flip: bool = True,
    fine_tune: int | None = None,
    options: dict[str, Any] | None = None,
) -> Config:
    """Read a config, given by path or by shipped name.

    Args:
        config: A config file, or a name such as ``'dakb_vgg16_cub'``.
        data_root: Replaces the root of every dataset.
        work_dir: Replaces the config's. The default is ``work_dirs/<config name>``, or
            ``work_dirs/<data name>`` for a config that has no data of its own.
        image_size: The side of the network's input, in pixels.
        holdout: Validate on this fraction of the training images.
        label_column: The label file's column of classes.
        flip: False never mirrors a training image.
        fine_tune: The number of epochs in stage 2.
        options: As ``--cfg-options``, applied last.

    Returns:
        The config, with an explicit ``work_dir``.
    """
    path = find_config(config)
    cfg = Config.fromfile(path)
    upgrade_work_dir_config(cfg)
    datasets = get_dataset_configs(cfg)
    if fine_tune and holdout is None and datasets.get("val", {}).get("split") == "val":
        # Fine-tuning has no out-of-fold score, so it needs held-out images.
        holdout = datasets["val"].get("holdout") or _FINE_TUNING_HOLDOUT
    is_for_any_data = data_root and datasets.get("train", {}).get("data_root", "") is None
    name = get_data_name(data_root) if data_root and is_for_any_data else path.stem
    cfg.work_dir = str(work_dir or cfg.get("work_dir") or get_default_work_dir(name))
    for split, dataset in datasets.items():
        if data_root is not None:
            dataset.data_root = str(Path(data_root).expanduser().absolute())
        if image_size is not None:
            set_image_size(dataset.get("pipeline", []), image_size)
        if not flip:
            remove_flips(dataset.get("pipeline", []))
        if holdout is not None:
            _require_dataset_support(is_indexed_dataset(dataset), "holdout", dataset)
            dataset.holdout = holdout
            if split == "val":
                dataset.split = "val"
        if label_column is not None:
            _require_dataset_support(
                is_indexed_dataset(dataset, OwnImages), "label_column", dataset
            )
            dataset.label_column = label_column
    apply_options(cfg, options or {})
    if fine_tune is not None:
        if "stage1_epochs" not in (cfg.get("train_cfg") or {}):
            raise UserError("--fine-tune needs TwoStageTrainLoop: set train_cfg.max_epochs instead")
        cfg.train_cfg.max_epochs = cfg.train_cfg.stage1_epochs + fine_tune
    return cfg


def uses_custom_dataset(cfg: Config) -> bool:
    """Return whether a config trains on ``OwnImages``."""
    return is_indexed_dataset(get_dataset_config(cfg, "train"), OwnImages)


def _require_dataset_support(is_supported: bool, argument: str, dataset: ConfigDict) -> None:
    if not is_supported:
        raise UserError(f"{dataset.get('type')} has no use for `{argument}`: leave it out")


def apply_options(cfg: Config, options: dict[str, Any]) -> None:
    """Merge values with dotted keys into ``cfg``, and reject any key that nothing reads."""
    try:
        cfg.merge_from_dict(copy.deepcopy(options))
    except (TypeError, KeyError) as error:
        raise UserError(f"cannot apply `options`: {error}") from error
    require_known_keys(cfg, options)


def get_dataset_configs(cfg: Config) -> dict[str, ConfigDict]:
    """Return the dataset config of each split that has a loader."""
    configs = {split: get_dataset_config(cfg, split) for split in SPLITS}
    return {split: config for split, config in configs.items() if config}


def find_config(config: str | Path) -> Path:
    """Return the path of a config file, or of a shipped config given by name."""
    path = Path(config).expanduser()
    if path.is_file():
        if path.suffix not in (".py", ".json", ".yaml", ".yml"):
            raise UserError(f"{path} is not a config: give the config first, as a .py file")
        return path
    shipped = list_shipped_configs()
    name = str(config).removesuffix(".py")
    if name in shipped:
        return shipped[name]
    if path.is_dir():
        raise UserError(
            f"{path} is a directory, not a config: to train on it, use --data-root {path}"
        )
    raise UserError(f"no config {config}: give a file, or one of {', '.join(shipped)}")
