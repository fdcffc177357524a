"""Registers our configs and trained models with the entry points of MMPretrain and timm."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.apis import ModelHub
from mmpretrain.models import VGG, BaseRetriever, ImageClassifier, ImageToImageRetriever
from mmpretrain.registry import MODELS
from modelindex.models.Model import Model

from ..checkpoints import read_checkpoint
from ..checkpoints.migrations.format_1 import RecordDefaultsHook
from ..checkpoints.model_directory import is_package_weights_file
from ..checkpoints.stored_config import sanitize_model_config
from ..datasets.transforms import Preprocessing
from ..engine import FineGrainedRunner
from ..models import JoinedClassifier, TimmFeatures, contract
from ..models.backbones.pretrained import skip_pretrained_weights
from ..models.backbones.timm_features import find_incomplete_backbones, load_missing_backbones
from ..models.classifiers.timm_models import DAKB
from ..utils import upstream
from ..utils.errors import UserError
from ..utils.registry import flatten_config, get_registered_class, is_dakb_class
from .config import get_config_directory, list_shipped_configs
from .model import build_inference_model, build_trained_network


def register_with_mmpretrain() -> None:
    """Make ``dakb_mm::`` bases, ``get_model``, the inferencer and MMPretrain's scripts work."""
    upstream.patch_config_bases("dakb_mm", get_config_directory())
    upstream.patch_get_model(_build_trained_model, _load_stock_model)
    upstream.patch_runner_selection(_build_stock_runner)
    upstream.patch_constructor(ImageClassifier, _configure_backbone)
    upstream.patch_constructor(ImageToImageRetriever, _configure_backbone)
    for name, path in list_shipped_configs().items():
        ModelHub._models_dict.setdefault(name, Model(name, config=str(path)))


def register_with_timm() -> None:
    """Make ``timm.create_model`` apply the settings that its ``checkpoint_path`` stores."""
    upstream.patch_timm_checkpoint_path(_load_timm_checkpoint)


def _load_timm_checkpoint(model: Any, source: str | Path) -> bool:
    path = Path(source)
    if not isinstance(model, DAKB):
        return False
    if not (path.is_dir() or path.suffix == ".pth" or is_package_weights_file(path)):
        return False
    checkpoint = read_checkpoint(path)
    if not (checkpoint.record and checkpoint.record.metadata.model_config):
        return False
    config = sanitize_model_config(checkpoint.record.metadata.model_config)
    model.load_trained_model(config, checkpoint.weights)
    return True


def _configure_backbone(model: Any) -> None:
    """Tell ``TimmFeatures`` how its inputs are normalised, and refuse a VGG that gives no map."""
    preprocessor = model.data_preprocessor
    # JoinedClassifier converts the inputs for each of its backbones itself.
    if hasattr(preprocessor, "mean") and not isinstance(model, JoinedClassifier):
        for backbone in contract.find_modules(model, TimmFeatures):
            backbone.set_input_statistics(preprocessor.mean, preprocessor.std)
    has_classifier = any(vgg.num_classes > 0 for vgg in contract.find_modules(model, VGG))
    needs_map = any(
        is_dakb_class(type(module)) for module in model.modules() if module is not model
    )
    if has_classifier and needs_map:
        raise UserError(
            "MMPretrain's VGG ends in its own classifier, and gives no feature map: set "
            "model.backbone.num_classes=-1, and with_last_pool=False for the paper's map size"
        )


class _MissingBackboneHook(Hook):
    """Loads the pretrained weights of each backbone that a stock runner's checkpoint lacks."""

    priority = "HIGHEST"

    def before_train(self, runner: Runner) -> None:
        load_missing_backbones(runner.model)

    before_val = before_train
    before_test = before_train


def _build_stock_runner(from_cfg: Callable[[Any], Runner], cfg: Any) -> Runner:
    with skip_pretrained_weights(bool(cfg.get("load_from") or cfg.get("resume"))):
        runner = from_cfg(cfg)
    if not isinstance(runner, FineGrainedRunner):
        hook = RecordDefaultsHook(repr(runner.cfg.to_dict()))
        if hook.defaults:
            runner.register_hook(hook)
        if find_incomplete_backbones(runner.model):
            runner.register_hook(_MissingBackboneHook())
    return runner


def _load_stock_model(get_model: Callable[[], Any]) -> Any:
    with skip_pretrained_weights():
        model = get_model()
    load_missing_backbones(model)
    return model


def _build_trained_model(source: Any, pretrained: Any, device: Any) -> Any:
    """Return a network that runs the inference graph, if the config and the checkpoint are ours."""
    config = _load_package_config(source) if isinstance(pretrained, str | os.PathLike) else None
    if config is None:
        return None
    if issubclass(get_registered_class(config.model.type, MODELS) or object, BaseRetriever):
        return None  # It has no inference graph, so MMPretrain loads it.
    checkpoint = read_checkpoint(os.fspath(pretrained))
    preprocessing = checkpoint.record and checkpoint.record.metadata.preprocessing_config
    if not checkpoint.record or not preprocessing:
        return None
    network: Any = build_trained_network(checkpoint, device or "cpu")
    build_inference_model(network, checkpoint.record.evaluation).bind_to_network()
    config.merge_from_dict({"test_dataloader.dataset.pipeline": preprocessing["pipeline"]})
    # MMPretrain's inferencers read these three attributes.
    network._config = config
    network._metainfo = None
    network._dataset_meta = {"classes": checkpoint.record.metadata.class_names}
    network.load_image = Preprocessing(**preprocessing).load
    return network


def _load_package_config(source: Any) -> Config | None:
    """Return the config that ``source`` names, if its model uses one of our modules."""
    if isinstance(source, str | os.PathLike):
        path = list_shipped_configs().get(str(source), Path(source))
        source = Config.fromfile(path) if path.suffix == ".py" else None
    if not isinstance(source, Config):
        return None
    names = [value for key, value in flatten_config(source.get("model")) if key.endswith("type")]
    classes = filter(None, (get_registered_class(name, MODELS) for name in names))
    return copy.deepcopy(source) if any(map(is_dakb_class, classes)) else None
