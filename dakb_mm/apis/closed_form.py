"""The closed-form fit of a classifier, which the command, the loop and the estimator call."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..checkpoints import EvaluationResult, ModelMetadata
from ..engine.class_weights import resolve_weighted_prior
from ..evaluation.class_prior import ClassPrior
from ..evaluation.functional.score import (
    MEAN_PER_CLASS,
    OUT_OF_FOLD,
    TOP_1,
    Score,
    is_class_imbalanced,
)
from ..features import FeatureExtractor
from ..fit import CrossValidationResult, OODDetector, RidgeFit, fit_classifier
from ..images import find_originals, group_related_images, merge_augmented_groups
from ..models import contract
from ..models.utils.linear import NamedLinear, StandardizedLinear
from ..utils.errors import UserError


@dataclass(frozen=True)
class FitResult:
    """The result of a closed-form fit.

    Attributes:
        classifier: A fitted copy of ``head.fc``, on the CPU.
        evaluation: Its cross-validation result, calibration, OOD detector and out-of-fold score.
    """

    classifier: nn.Module
    evaluation: EvaluationResult


@torch.no_grad()
def fit_model(
    extractor: FeatureExtractor,
    metadata: ModelMetadata,
    class_prior: ClassPrior | None = None,
    use_names: bool = True,
) -> FitResult:
    """Fit a linear classifier to the embeddings of the training images, by ridge regression.

    Args:
        extractor: Of the frozen network. Its ``head.fc`` is left unchanged.
        metadata: Supplies the training images, the classes, ``train_cfg`` and the class weights.
        class_prior: Replaces ``train_cfg.class_prior``.
        use_names: False disables the zero-shot prior, whatever ``train_cfg.use_names`` is.

    Returns:
        The classifier, and its cross-validated evaluation.
    """
    model = extractor.model
    contract.require_single_label(model, "the closed-form fit", "set train_cfg.direct_fit=False")
    images = metadata.images.train
    classes = metadata.class_names
    linear = contract.get_linear_classifier(model)
    if not isinstance(linear, nn.Linear) or linear.bias is None:
        raise UserError(
            "the closed-form fit needs a linear head.fc: set train_cfg.direct_fit=False"
        )
    if not images or not metadata.class_sizes:
        raise UserError(
            "the closed-form fit needs local images with one label each: "
            "set train_cfg.direct_fit=False"
        )
    train_cfg = metadata.training_config.get("train_cfg") or {}
    frequencies = resolve_weighted_prior(metadata, class_prior)

    embeddings = extractor.extract_embeddings(images, "Reading the training images")
    text_embeddings = None
    if use_names and train_cfg.get("use_names", True) and contract.supports_zero_shot(model):
        text_embeddings = extractor.embed_class_names(classes)
    indices = {name: index for index, name in enumerate(classes)}
    fit = fit_classifier(
        embeddings,
        [indices[str(image.label)] for image in images],
        len(classes),
        merge_augmented_groups(images, group_related_images(images)),
        part_widths=contract.get_part_widths(model),
        name_vectors=text_embeddings,
        class_shares=frequencies,
        is_typical=[image.is_randomly_sampled for image in images],
    )

    # Holding an image out of the fit does not remove it from weights that were trained on it.
    originals = find_originals(images, metadata.images.inherited)
    is_unseen = torch.tensor([metadata.images.is_complete and not match for match in originals])
    cross_validation = replace(
        fit.cross_validation,
        is_scored=fit.cross_validation.is_scored & is_unseen,
        is_confirmed=torch.tensor([image.is_confirmed for image in images]),
    )
    score = score_cross_validation(cross_validation)
    evaluation = EvaluationResult(
        calibration=cross_validation.compute_calibration(),
        cross_validation=dict(vars(cross_validation)),
        ood_detector=dict(vars(fit.ood_detector)),
        scores=[score] if score else [],
    )
    return FitResult(_build_classifier(model, fit, text_embeddings), evaluation)


def _build_classifier(
    model: contract.Classifier, fit: RidgeFit, text_embeddings: Tensor | None
) -> nn.Module:
    """Copy ``head.fc``, resize it to the fit's class count, and assign the fitted weights."""
    classifier = contract.copy_linear_classifier(model)
    class_count = len(fit.bias)
    vars(classifier)["out_features"] = class_count
    for name, tensor in classifier.state_dict(keep_vars=True).items():
        if name in ("weight", "bias", "name_vectors", "name_gain"):
            tensor.data = tensor.new_zeros(class_count, *tensor.shape[1:])
    if isinstance(classifier, StandardizedLinear):
        classifier.assign(fit.weight, fit.bias, fit.mean)
    else:
        classifier.load_state_dict({"weight": fit.weight, "bias": fit.bias})
    if isinstance(classifier, NamedLinear) and text_embeddings is not None:
        classifier.name_gain.copy_(fit.name_gain)
        classifier.name_vectors.copy_(text_embeddings)
    return classifier


def get_cross_validation(evaluation: EvaluationResult) -> CrossValidationResult | None:
    """Return the cross-validation result, if the classifier is still that of a closed-form fit."""
    fields = evaluation.cross_validation
    return CrossValidationResult(**fields) if fields else None


def get_ood_detector(evaluation: EvaluationResult) -> OODDetector | None:
    """Return the OOD detector, if the model has one."""
    return OODDetector(**evaluation.ood_detector) if evaluation.ood_detector else None


def score_cross_validation(result: CrossValidationResult | None) -> Score | None:
    """Return the out-of-fold score, or None if there is no result or no image could be scored."""
    top1 = result.estimate_accuracy() if result else None
    if result is None or top1 is None:
        return None
    estimates = {TOP_1: top1, MEAN_PER_CLASS: result.estimate_mean_class_accuracy()}
    is_imbalanced = is_class_imbalanced(result.labels[result.is_scored].numpy())
    return Score(
        split=OUT_OF_FOLD,
        image_count=int(result.is_counted.sum()),
        metrics={name: estimate.value for name, estimate in estimates.items()},
        effective_sample_size=result.compute_effective_sample_size(),
        has_correlated_leakage=result.has_correlated_leakage,
        intervals={name: [estimate.low, estimate.high] for name, estimate in estimates.items()},
        primary_metric=MEAN_PER_CLASS if is_imbalanced else TOP_1,
    )
