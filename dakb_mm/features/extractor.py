"""The feature extractor, which computes each feature of a frozen network once."""

import functools
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from mmengine.dist import barrier, get_dist_info, is_main_process
from torch import Tensor
from tqdm import tqdm

from ..checkpoints import ModelMetadata
from ..datasets.transforms import Preprocessing
from ..images import ImageRecord, ImageSource, require_decodable_images
from ..models import contract
from ..models.backbones import siglip
from ..models.backbones.pretrained import wrap_load_errors
from ..models.config import select_output_settings
from ..models.contract import Classifier
from ..utils.errors import UserError
from ..version import __version__
from .batching import get_max_batch_size, iterate_batched, raise_if_error, split_into_batches
from .cache import FeatureTable, InsufficientSpaceError, Row, remove_tables
from .fingerprint import compute_fingerprint
from .reduction import MAX_REDUCTION_IMAGES, fit_reductions
from .views import Views

FeatureType = Literal["maps", "embeddings"]
_MAP_BATCH_SIZE = 8
_TEXT_TABLE_NAME = compute_fingerprint(siglip.REPOSITORY, __version__)


class FeatureExtractor:
    """Extracts a frozen network's feature maps and embeddings, through a cache on disk.

    A cache table is named after the weights when it is first used. After they change, call
    ``clear_cache``.

    Args:
        model: The classifier. Its ``head.fc`` is not used.
        metadata: Of that model. Its inherited images are those that the weights were trained on.
        cache_directory: None disables the cache.
        shared_cache_directory: A cache of the backbone's maps that other runs use too.
        reduction_image_count: The sample size for fitting a new channel reduction.
        seed: Selects that sample.

    Attributes:
        shared_seconds: The time spent on maps for the shared cache.
    """

    def __init__(
        self,
        model: Classifier,
        metadata: ModelMetadata,
        cache_directory: Path | None,
        shared_cache_directory: Path | None = None,
        reduction_image_count: int = MAX_REDUCTION_IMAGES,
        seed: int = 0,
    ) -> None:
        self.model = model
        self.metadata = metadata
        self.cache_directory = cache_directory
        self.shares_maps = shared_cache_directory is not None and contract.is_single_pass(model)
        self.shared_seconds = 0.0
        self._map_directory = shared_cache_directory if self.shares_maps else None
        self._reduction_image_count = reduction_image_count
        self._seed = seed
        self._tables: dict[FeatureType, FeatureTable] = {}
        self._inspected_files: dict[str, tuple[tuple[int, ...], ImageRecord]] = {}
        self._temporary_directory: tempfile.TemporaryDirectory | None = None

    def use_temporary_cache(self) -> None:
        """Cache features in a directory that is deleted with this object."""
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="dakb_")
        self.cache_directory = Path(self._temporary_directory.name)

    def __getstate__(self) -> dict[str, Any]:
        # A copy, which may be on another machine, opens the cache again.
        is_temporary = self._temporary_directory is not None
        reset: dict = {"_tables": {}, "_inspected_files": {}, "_temporary_directory": None}
        return {"attributes": vars(self) | reset, "is_temporary": is_temporary}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"])
        if state["is_temporary"]:
            self.use_temporary_cache()

    def inspect_sources(self, sources: Sequence[ImageSource]) -> list[ImageRecord]:
        """Return a validated record for each source. An unchanged file is decoded only once."""
        if not len(sources):
            raise UserError("no images were given")
        images = [self._get_image_record(source) for source in sources]
        require_decodable_images(images)
        return images

    def _get_image_record(self, source: ImageSource) -> ImageRecord:
        image = ImageRecord(source)
        try:
            status = os.stat(image.path)  # noqa: PTH116  Building a Path takes longer than the call.
        except OSError:
            return image  # It is not a file, or validation will report it as missing.
        version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if self._inspected_files.get(image.path, [None])[0] != version:
            self._inspected_files[image.path] = (version, image)
        return self._inspected_files[image.path][1]

    def extract_embeddings(
        self, images: Sequence[ImageRecord], title: str = "Reading the images"
    ) -> "CachedEmbeddings | Tensor":
        """Extract embeddings through the test pipeline, first fitting any new channel reduction.

        Args:
            images: The images.
            title: Of the progress bar.

        Returns:
            ``(N, D)`` embeddings on the CPU. With a cache, rows are read when they are indexed.
        """
        if self.metadata.preprocessing_config is None:
            raise UserError("the closed-form fit needs the pipeline of the test_dataloader")
        views = Views(images, Preprocessing(**self.metadata.preprocessing_config).steps)
        # Cached embeddings would be stale if a reduction were fitted after them.
        fit_reductions(
            self.model, views.load_pixels, len(views), self._reduction_image_count, self._seed
        )
        self.fill_cache("embeddings", views, range(len(views)), title)
        embeddings = CachedEmbeddings(self, views)
        return embeddings if self.cache_directory else embeddings[np.arange(len(views))]

    def embed_class_names(self, names: Sequence[str]) -> Tensor:
        """Return SigLIP's ``(C, width)`` text embeddings. Its text tower runs only on new names."""
        with wrap_load_errors(siglip.MODEL_NAME):
            if self.cache_directory is None:
                return siglip.encode_class_names(names)
            table = FeatureTable(self.cache_directory, _TEXT_TABLE_NAME)
            keys = [compute_fingerprint(name) for name in names]
            missing = {key: name for key, name in zip(keys, names, strict=True) if key not in table}
            if missing:
                table.append(list(missing), zip(siglip.encode_class_names(list(missing.values()))))
                table.refresh()
        return table.read(keys)[0]

    @functools.cached_property
    def backbone_fingerprint(self) -> str:
        """The fingerprint of the backbone's weights."""
        return compute_fingerprint(self.model.backbone.state_dict())

    def _compute_table_name(self, feature_type: FeatureType) -> str:
        model = self.model
        model_settings = select_output_settings(self.metadata.model_config)
        if feature_type == "maps":
            branches = [model_settings, *(model_settings.get("branches") or {}).values()]
            settings = [(branch or {}).get("backbone") for branch in branches]
            modules = [*model.backbone.modules(), *model.data_preprocessor.modules()]
            weights = {}
        else:
            settings = model_settings
            modules = list(model.modules())
            weights = {
                name: tensor
                for name, tensor in model.state_dict().items()
                if not name.startswith(("backbone.", "head.fc."))
            }
        classes = list(dict.fromkeys(type(module) for module in modules))
        input_statistics = (
            dict(model.data_preprocessor.named_buffers()),
            model_settings.get("data_preprocessor"),
        )
        environment = (__version__, contract.get_frozen_precision(model), input_statistics)
        return compute_fingerprint(
            environment, settings, classes, self.backbone_fingerprint, weights
        )

    def get_table(self, feature_type: FeatureType) -> FeatureTable | None:
        """Return the cache table of the present weights, or None if that cache is disabled."""
        directory = self._map_directory if feature_type == "maps" else self.cache_directory
        if directory and feature_type not in self._tables:
            name = self._compute_table_name(feature_type)
            self._tables[feature_type] = FeatureTable(directory, name)
        return self._tables.get(feature_type)

    def find_missing_rows(
        self, feature_type: FeatureType, views: Views, rows: Sequence[int]
    ) -> list[int]:
        """Return the rows that are not cached, with only one row for identical files."""
        table = self.get_table(feature_type)
        if table is None:
            return list(rows)
        return list({views.keys[row]: row for row in rows if views.keys[row] not in table}.values())

    def fill_cache(
        self, feature_type: FeatureType, views: Views, rows: Sequence[int], title: str
    ) -> None:
        """Cache the missing ``rows``. Every rank must call this, and each computes a shard."""
        table = self.get_table(feature_type)
        if table is None:
            return
        table.drop_damaged_rows(views.keys[row] for row in rows)
        table.refresh()
        missing = self.find_missing_rows(feature_type, views, rows)
        if feature_type == "embeddings" and self.shares_maps:
            self.fill_cache("maps", views, missing, title)
        barrier()  # Every rank must find the same rows missing before any rank writes one.
        rank, world_size = get_dist_info()
        shard = missing[rank::world_size]
        start = time.perf_counter()
        with tqdm(
            self._compute_rows(feature_type, views, shard),
            desc=title,
            total=len(shard),
            unit="image",
            delay=1,
            mininterval=0.1 if sys.stderr.isatty() else 10,  # A log file keeps every update.
            disable=rank != 0,
        ) as progress:
            try:
                table.append([views.keys[row] for row in shard], progress)
            except InsufficientSpaceError:
                if feature_type != "maps":  # Cached maps only save time.
                    raise
        if feature_type == "maps":
            self.shared_seconds += time.perf_counter() - start
        barrier()
        table.refresh()
        if feature_type == "embeddings" and self.find_missing_rows(feature_type, views, rows):
            raise UserError(
                f"the features in {table.directory} are incomplete: put train_cfg.cache_dir on a "
                "disk that all machines share, or set train_cfg.cache=False"
            )

    def read_batch(self, feature_type: FeatureType, views: Views, rows: Sequence[int]) -> Row:
        """Return the result of ``read_rows`` on the model's device."""
        device = self.model.data_preprocessor.device
        tensors = self.read_rows(feature_type, views, rows)
        return tuple(_to_canonical_memory_format(tensor.to(device)) for tensor in tensors)

    def read_rows(self, feature_type: FeatureType, views: Views, rows: Sequence[int]) -> Row:
        """Read features from the cache, or compute them if any is missing.

        Returns:
            On the CPU, the backbone's ``(B, C, h, w)`` maps, or a tuple of one ``(B, passes, D)``.
        """
        table = self.get_table(feature_type)
        if table is not None and not self.find_missing_rows(feature_type, views, rows):
            return table.read([views.keys[row] for row in rows])
        columns = zip(*self._compute_rows(feature_type, views, rows), strict=True)
        return tuple(torch.stack(column) for column in columns)

    def _compute_rows(
        self, feature_type: FeatureType, views: Views, rows: Sequence[int]
    ) -> Iterator[Row]:
        def compute(images: Tensor) -> Row:
            if feature_type == "maps":
                return contract.extract_backbone_maps(self.model, images)
            return (contract.extract_pass_embeddings(self.model, images),)

        map_table = self.get_table("maps") if feature_type == "embeddings" else None
        has_maps = {row: map_table is not None and views.keys[row] in map_table for row in rows}
        from_images = iterate_batched(
            self.model, compute, [row for row in rows if not has_maps[row]], views.load_pixels
        )
        from_maps = self._pool_cached_maps(views, [row for row in rows if has_maps[row]])
        return (raise_if_error(next(from_maps if has_maps[row] else from_images)) for row in rows)

    def _pool_cached_maps(self, views: Views, rows: Sequence[int]) -> Iterator[Row]:
        batch_size = min(_MAP_BATCH_SIZE, get_max_batch_size(self.model))
        for batch in split_into_batches(rows, batch_size):
            maps = self.read_batch("maps", views, batch)
            with torch.no_grad():
                feats = contract.apply_neck(self.model.eval(), maps)
                embeddings = self.model.head.pre_logits(feats)[:, None].cpu()
            yield from zip(embeddings)

    def clear_cache(self, keep_embeddings: bool = False) -> None:
        """Delete this run's cache tables, optionally keeping those of the present weights."""
        kept = self.get_table("embeddings") if keep_embeddings else None
        barrier()
        if self.cache_directory is not None and is_main_process():
            remove_tables(self.cache_directory, [kept.name, _TEXT_TABLE_NAME] if kept else [])
        barrier()
        self._tables = {"embeddings": kept} if kept else {}
        vars(self).pop("backbone_fingerprint", None)


class CachedEmbeddings:
    """Reads the ``(N, D)`` embeddings of some views lazily, by an array of indices."""

    def __init__(self, extractor: FeatureExtractor, views: Views) -> None:
        self._extractor = extractor
        self._views = views

    @functools.cached_property
    def shape(self) -> tuple[int, int]:
        return len(self._views), self[np.arange(1)].shape[1]

    def __getitem__(self, index: np.ndarray) -> Tensor:
        (passes,) = self._extractor.read_rows("embeddings", self._views, index.tolist())
        # The mean of a linear classifier's logits is its logits for the mean embedding.
        return passes.mean(1) if passes.shape[1] > 1 else passes[:, 0]


def _to_canonical_memory_format(features: Tensor) -> Tensor:
    """Make cached and newly computed maps round alike in later layers."""
    memory_format = torch.channels_last if features.ndim == 4 else torch.contiguous_format
    return features.contiguous(memory_format=memory_format)
