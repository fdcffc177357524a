"""Expresses the loss's ``class_weight`` as the class prior of the closed-form fit."""

import torch
from torch import Tensor

from ..checkpoints import ModelMetadata
from ..evaluation.class_prior import ClassPrior, resolve_class_prior
from ..utils.errors import UserError


def resolve_weighted_prior(metadata: ModelMetadata, prior: ClassPrior | None = None) -> Tensor:
    """Multiply the class prior by the loss's ``class_weight``, if it has one.

    The minimiser of a weighted cross-entropy has the training frequencies times the weights as its
    prior. So the default prior is ``'training'`` with weights, and ``'equal'`` without.

    Args:
        metadata: Supplies the classes, the head's loss and ``train_cfg.class_prior``.
        prior: Replaces ``train_cfg.class_prior``.

    Returns:
        ``(C,)`` frequencies, up to a common factor.
    """
    prior = prior or (metadata.training_config.get("train_cfg") or {}).get("class_prior")
    loss = (metadata.model_config.get("head") or {}).get("loss")
    weights = loss.get("class_weight") if isinstance(loss, dict) else None
    if weights is None:
        return resolve_class_prior(prior or "equal", metadata)
    class_count = len(metadata.class_names)
    if not isinstance(weights, list | tuple) or len(weights) != class_count or min(weights) <= 0:
        raise UserError(
            "the closed-form fit needs model.head.loss.class_weight to hold a weight above 0 for "
            f"each of the {class_count} classes"
        )
    return resolve_class_prior(prior or "training", metadata) * torch.tensor(weights)
