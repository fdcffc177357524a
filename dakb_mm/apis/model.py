"""Builds a network from a checkpoint or a config, as an inference graph or a feature extractor."""

import copy
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from torch import nn

from ..checkpoints import Checkpoint, EvaluationResult, ModelMetadata, ModelRecord, TrainingImages
from ..checkpoints.stored_config import sanitize_model_config
from ..engine.config import get_reduction_options, get_seed
from ..engine.plan import resolve_training_config
from ..features import FeatureExtractor
from ..features.batching import set_max_batch_size
from ..models import contract
from ..models.backbones.pretrained import SkipInitMode
from ..models.config import add_preprocessor_config, resolve_defaults
from ..models.contract import Classifier
from ..models.inference import InferenceModel
from ..utils.devices import choose_device
from ..utils.errors import UserError
from ..utils.registry import flatten_config
from ..utils.upstream import suppress_logging
from .closed_form import get_ood_detector


def build_trained_network(
    checkpoint: Checkpoint, device: str | torch.device | None, precision: str = "auto"
) -> Classifier:
    """Rebuild a checkpoint's network, without fetching any pretrained weights.

    Args:
        checkpoint: From ``read_checkpoint``.
        device: The default is a GPU if there is one.
        precision: ``'auto'`` for the device's fastest, or ``'full'`` for float32.

    Returns:
        The network, in eval mode on that device.
    """
    metadata = checkpoint.require_record().metadata
    with suppress_logging(), SkipInitMode():
        network = contract.build_model(sanitize_model_config(metadata.model_config))
    if metadata.preprocessing_config is None:
        raise UserError(f"{checkpoint.path} was trained with no test_dataloader in its config")
    try:
        network.load_state_dict(checkpoint.weights)
    except RuntimeError as error:
        raise UserError(f"the weights in {checkpoint.path} do not fit its own config") from error
    return _prepare_for_inference(network, device, precision)


def _prepare_for_inference(
    network: Classifier, device: str | torch.device | None, precision: str
) -> Classifier:
    device = choose_device(device)
    contract.choose_precision(network, device, precision)
    return network.to(device).eval()


def build_inference_model(
    network: Classifier, evaluation: EvaluationResult, classifier: nn.Module | None = None
) -> InferenceModel:
    """Return the inference graph of a network, with its temperature and its OOD detector."""
    return InferenceModel(network, evaluation.temperature, get_ood_detector(evaluation), classifier)


def build_pretrained_extractor(
    cfg: Config, device: str | None, precision: str, cache_directory: Path | None
) -> FeatureExtractor:
    """Build the extractor of a config's network, with its pretrained weights and its seed."""
    if cfg.get("load_from"):
        raise UserError("to start from a trained model, use PhotoClassifier.load, not load_from")
    options = get_reduction_options(cfg)
    config = copy.deepcopy(cfg.model)
    config.head.num_classes = config.head.get("num_classes") or 2
    if cfg.get("data_preprocessor"):
        config.setdefault("data_preprocessor", cfg.data_preprocessor)
    with suppress_logging(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(options["seed"])
        network: Any = contract.build_model(copy.deepcopy(config))
        if config.get("pretrained") or any("init_cfg" in key for key, _ in flatten_config(config)):
            network.init_weights()  # mmengine's method takes a second, to log every weight.
    set_max_batch_size(network, (cfg.get("train_dataloader") or {}).get("batch_size", 32))
    metadata = ModelMetadata(
        model_config=add_preprocessor_config(resolve_defaults(config), network),
        training_config=resolve_training_config(cfg),
        images=TrainingImages(is_complete=True),
    )
    _require_linear_classifier(network)
    network = _prepare_for_inference(network, device, precision)
    return FeatureExtractor(network, metadata, cache_directory, None, **options)


def build_trained_extractor(
    network: Classifier, record: ModelRecord, cache_directory: Path | None
) -> FeatureExtractor:
    """Build the extractor of a trained network, whose classifier is about to be replaced."""
    _require_linear_classifier(network)
    stored = record.metadata
    inherited = stored.images.seen
    is_complete = stored.images.is_complete
    cross_validation = record.evaluation.cross_validation
    if cross_validation:  # A closed-form fit trains only the classifier.
        inherited = list(stored.images.inherited)
        is_complete = is_complete or bool(cross_validation["is_scored"].any())
    images = TrainingImages(inherited=inherited, is_complete=is_complete)
    metadata = ModelMetadata(stored.model_config, stored.training_config, images=images)
    seed = get_seed(stored.training_config) or 0
    return FeatureExtractor(network, metadata, cache_directory, seed=seed)


def merge_weights(network: Classifier, classifier: nn.Module) -> dict[str, torch.Tensor]:
    """Return the network's state dict, with ``classifier`` in place of ``head.fc``."""
    return network.state_dict() | classifier.state_dict(prefix="head.fc.")


def _require_linear_classifier(network: Classifier) -> None:
    if not isinstance(contract.get_linear_classifier(network), nn.Linear):
        raise UserError("the closed-form fit needs a model whose head has a linear classifier, fc")
