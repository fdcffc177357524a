"""Builds datasets from their configs."""

from collections.abc import Sequence
from typing import Any

from mmpretrain.registry import DATASETS

from ..checkpoints.metadata import get_dataset_config
from ..images import SPLITS, ImageRecord, ImageTable
from ..utils.errors import UserError
from ..utils.registry import get_constructor_arguments, get_registered_class
from .base import IndexedDataset


def build_dataset(
    config: dict,
    seen_images: Sequence[ImageRecord] = (),
    model_classes: Sequence[str] | None = None,
    tables: dict[tuple, ImageTable] | None = None,
) -> Any:
    """Build and fully initialise a dataset.

    Args:
        config: The config of any registered dataset, or of a wrapper around one.
        seen_images: The images that the model has been trained on. An ``IndexedDataset`` keeps
            them out of evaluation.
        model_classes: The class names of the model to test, for a dataset that can follow them.
        tables: A cache, which this call updates. Datasets that are built with the same dict read
            the same data only once.

    Returns:
        The dataset.
    """
    tables = {} if tables is None else tables

    def add_runtime_arguments(config: dict) -> dict:
        if isinstance(config.get("dataset"), dict):
            return {**config, "dataset": add_runtime_arguments(config["dataset"])}
        if not is_indexed_dataset(config):
            return dict(config)
        cls = get_registered_class(config["type"], DATASETS)
        table = tables.get(_get_cache_key(config))
        return {**config, **cls.get_model_kwargs(seen_images, model_classes), "table": table}

    try:
        dataset = DATASETS.build(add_runtime_arguments(config))
        if hasattr(dataset, "full_init"):
            dataset.full_init()
    except AssertionError as error:  # MMPretrain's datasets validate a directory with assert.
        raise UserError(
            f"the config's {config.get('type')} cannot read {config.get('data_root')} "
            f"({str(error).partition('. ')[0]}): for your own images, set type='OwnImages'"
        ) from error
    if isinstance(dataset, IndexedDataset):
        tables[_get_cache_key(config)] = dataset.table
    return dataset


def resolve_dataset_defaults(training_config: dict) -> dict:
    """Write the defaults that determine pixels and splits into each dataset config, in place.

    Returns:
        ``training_config``.
    """
    for split in SPLITS:
        config = get_dataset_config(training_config, split)
        if config and is_indexed_dataset(config):
            defaults = get_constructor_arguments(get_registered_class(config["type"], DATASETS))
            for key in ("holdout", "holdout_seed", "decoding"):
                config.setdefault(key, defaults[key])
    return training_config


def is_indexed_dataset(config: dict | None, cls: type[IndexedDataset] = IndexedDataset) -> bool:
    """Return whether the ``type`` of a dataset config is ``cls`` or one of its subclasses."""
    return issubclass(get_registered_class((config or {}).get("type"), DATASETS) or object, cls)


def _get_cache_key(config: dict) -> tuple:
    return tuple(str(config.get(key)) for key in ("type", "data_root", "label_column"))
