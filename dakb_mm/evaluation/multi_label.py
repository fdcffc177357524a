"""Recognises multi-label configs and datasets, and computes their metrics."""

from typing import Any

import torch
from mmpretrain.evaluation import AveragePrecision, MultiLabelMetric
from mmpretrain.models import MultiLabelClsHead
from mmpretrain.registry import MODELS
from mmpretrain.structures import label_to_onehot
from torch import Tensor

from ..checkpoints import ModelRecord
from ..checkpoints.stored_config import sanitize_model_config
from ..models.heads.base_heads import MULTI_LABEL_THRESHOLD, DescriptorHead, is_sigmoid_loss
from ..utils.errors import UserError
from ..utils.registry import get_registered_class
from .functional.calibration import describe_calibration
from .functional.score import MACRO_F1, MACRO_PRECISION, MACRO_RECALL, MEAN_AP


def is_multi_label_config(model_config: dict) -> bool:
    """Return what ``contract.is_multi_label`` would for this model, without building it."""
    head = model_config.get("head") or {}
    # The head of a JoinedClassifier has no type.
    cls = get_registered_class(head.get("type", DescriptorHead), MODELS) or object
    if not (issubclass(cls, DescriptorHead) and head.get("loss")):
        return issubclass(cls, MultiLabelClsHead)
    try:
        return is_sigmoid_loss(MODELS.build(sanitize_model_config(head["loss"])))
    except UserError:  # ``dakb info`` also describes a model whose loss is not imported.
        return False


def is_multi_label_dataset(dataset: Any) -> bool:
    """Return whether a sample's ``gt_label`` is a list of no class or of several."""
    if not hasattr(dataset, "get_data_info"):
        return False
    for index in range(len(dataset)):
        label = dataset.get_data_info(index).get("gt_label")
        if not isinstance(label, list | tuple):
            return False
        if len(label) != 1:
            return True
    return False


def describe_model_calibration(record: ModelRecord) -> str:
    """Describe to the user what a model's probabilities are, and whether they are calibrated."""
    if is_multi_label_config(record.metadata.model_config):
        return "Probabilities are uncalibrated: this model is multi-label, so each is a sigmoid."
    return describe_calibration(record.evaluation.calibration)


def get_label_matrix(dataset: Any, class_count: int) -> Tensor:
    """Return the ``(N, class_count)`` indicators of each sample's ``gt_label``."""
    samples = map(dataset.get_data_info, range(len(dataset)))
    return torch.stack([label_to_onehot(sample["gt_label"], class_count) for sample in samples])


def compute_multi_label_metrics(probabilities: Tensor, labels: Tensor) -> dict[str, float]:
    """Compute the defaults of MMPretrain's ``AveragePrecision`` and ``MultiLabelMetric``.

    Args:
        probabilities: ``(N, C)``.
        labels: ``(N, C)`` indicators.

    Returns:
        Each metric in per cent, under MMPretrain's name for it.
    """
    precision, recall, f1_score, _ = MultiLabelMetric.calculate(
        probabilities, labels, thr=MULTI_LABEL_THRESHOLD
    )
    return {
        MEAN_AP: float(AveragePrecision.calculate(probabilities, labels)),
        MACRO_PRECISION: float(precision),
        MACRO_RECALL: float(recall),
        MACRO_F1: float(f1_score),
    }
