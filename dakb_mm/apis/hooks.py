"""The hooks through which the runner reaches the closed-form fit and the finalisation."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import all_gather_object, collect_results
from mmengine.hooks import Hook
from mmpretrain.models import BaseRetriever
from mmpretrain.registry import HOOKS
from torch import Tensor

from ..checkpoints import Checkpoint, EvaluationResult, ModelRecord, read_checkpoint
from ..datasets.base import IndexedDataset
from ..engine import FineGrainedRunner, SafeCheckpointHook, TwoStageTrainLoop, feature_steps
from ..engine.plan import RunResult
from ..evaluation.functional.calibration import Calibration, calibrate_temperature
from ..evaluation.functional.score import TOP_1, Score
from ..evaluation.scoring import score_dataset
from ..features import compute_fingerprint
from ..fit import fit_ood_detector
from ..models import contract
from .closed_form import fit_model, get_cross_validation, score_cross_validation
from .diagnostics import describe_diagnostics
from .finalization import finalize_model

# The probabilities and the label of each image, or None unless it has exactly one label.
_Predictions = list[tuple[Tensor, int] | None]


@HOOKS.register_module()
class ClosedFormFitHook(Hook):
    """Fits ``head.fc`` in closed form when the loop asks for it. The runner adds this hook."""

    def fit_classifier(self, runner: FineGrainedRunner) -> None:
        """Assign the fitted weights to the model, and their evaluation to the runner's record."""
        loop: Any = runner.train_loop
        result = fit_model(loop.extractor, runner.record.metadata, loop.class_prior, loop.use_names)
        runner.unwrapped_model.head.fc.load_state_dict(result.classifier.state_dict())
        runner.set_evaluation(replace(result.evaluation, scores=()))  # Scores are added at the end.


@HOOKS.register_module()
class FinalizationHook(Hook):
    """Scores the stored final weights, and finalises the model. The runner adds this hook.

    It keeps the outputs of the validation after the last step, to avoid repeating it.
    """

    def __init__(self) -> None:
        self._metrics: Mapping[str, Any] = {}
        self._predictions: _Predictions = []
        self._validated_fingerprint: str | None = None

    def after_val_iter(
        self, runner: FineGrainedRunner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if not runner.plan.is_training or runner.iter < runner.max_iters:
            return
        if batch_idx == 0:  # By now an EMAHook has swapped its weights in.
            self._validated_fingerprint = compute_fingerprint(runner.unwrapped_model.state_dict())
            self._predictions = []
        self._predictions += _collect_predictions(outputs)

    def after_val_epoch(self, runner: FineGrainedRunner, metrics: dict | None = None) -> None:
        self._metrics = dict(metrics or {})

    def finalize_run(self, runner: FineGrainedRunner) -> None:
        """Set ``runner.result``, and write the final model unless the run was already finished."""
        plan = runner.plan
        checkpoint = plan.finished_checkpoint or _read_final_checkpoint(runner)
        if checkpoint:
            # With an EMA or a best epoch, the stored weights differ from those in memory.
            runner.unwrapped_model.load_state_dict(checkpoint.weights)
        stored = checkpoint.record if checkpoint and checkpoint.record else runner.record
        use_cache = stored.state.stage == runner.record.state.stage and not plan.finished_checkpoint
        scores, calibration = self._evaluate(runner, use_cache)
        out_of_fold_score = score_cross_validation(get_cross_validation(stored.evaluation))
        if out_of_fold_score:
            scores.insert(0, out_of_fold_score)
        if checkpoint is None:
            runner.result = RunResult(None, scores)
            return
        if plan.finished_checkpoint:
            runner.result = RunResult(checkpoint.path, scores, describe_diagnostics(stored))
            return

        evaluation = EvaluationResult(calibration)
        notes = []
        if stored.evaluation.cross_validation:  # Even after stage 2, the fit may be the best epoch.
            evaluation = stored.evaluation
        elif _is_fine_tuned_closed_form_fit(runner):
            evaluation = replace(evaluation, ood_detector=_refit_ood_detector(runner))
            notes = _describe_fine_tuning_gain(runner, scores[0])
        runner.update_state(stage=stored.state.stage, completed_steps=stored.state.completed_steps)
        runner.set_evaluation(replace(evaluation, scores=scores))

        def write_model(record: ModelRecord) -> None:
            replace(checkpoint, record=record).write()

        name = Path(checkpoint.path).name
        runner.result = finalize_model(
            runner.record, plan.work_dir, runner.run_dir, name, write_model, notes
        )

    def _evaluate(
        self, runner: FineGrainedRunner, use_cache: bool
    ) -> tuple[list[Score], Calibration | None]:
        """Score the validation and test splits, and calibrate on a true validation split."""
        datasets = runner.plan.datasets
        metadata = runner.record.metadata
        scores = []
        calibration = None
        if "val" in datasets:
            if self._has_validated(runner.unwrapped_model):
                metrics = self._metrics
                predictions = self._predictions
            else:
                metrics, predictions = _predict_split(runner, "val", use_cache)
            scores.append(score_dataset(metadata, datasets["val"], "val", metrics))
            calibration = _calibrate(runner, predictions)
        if "test" in datasets:
            metrics = _predict_split(runner, "test", use_cache)[0]
            scores.append(score_dataset(metadata, datasets["test"], "test", metrics))
        return scores, calibration

    def _has_validated(self, model: contract.Classifier) -> bool:
        """Return whether the last validation used exactly these weights, on every rank."""
        fingerprint = self._validated_fingerprint
        is_same = fingerprint is not None and fingerprint == compute_fingerprint(model.state_dict())
        return all(all_gather_object(is_same))


def _read_final_checkpoint(runner: FineGrainedRunner) -> Checkpoint | None:
    for hook in runner.hooks:
        if isinstance(hook, SafeCheckpointHook):
            return read_checkpoint(hook.ensure_final_checkpoint(runner))
    return None


def _predict_split(
    runner: FineGrainedRunner, split: str, use_cache: bool
) -> tuple[Mapping[str, Any], _Predictions]:
    """Return a split's metrics and this rank's predictions, without calling any hook."""
    model = runner.unwrapped_model.eval()
    loop: Any = runner.val_loop if split == "val" else runner.test_loop
    batches = None
    if use_cache and isinstance(runner.train_loop, TwoStageTrainLoop):
        name = "validation" if split == "val" else split
        batches = runner.train_loop.build_feature_batches(loop.dataloader, name)
    predictions = []
    for batch in batches or loop.dataloader:
        outputs = feature_steps.predict_batch(model, batch)
        loop.evaluator.process(data_samples=outputs, data_batch=batch)
        predictions += _collect_predictions(outputs)
    return loop.evaluator.evaluate(len(loop.dataloader.dataset)), predictions


def _collect_predictions(samples: list) -> _Predictions:
    return [
        (sample.pred_score.float().cpu(), int(sample.gt_label))
        if "pred_score" in sample and len(sample.get("gt_label", ())) == 1
        else None
        for sample in samples
    ]


def _calibrate(runner: FineGrainedRunner, predictions: _Predictions) -> Calibration | None:
    dataset = runner.plan.datasets["val"]
    gathered = collect_results(predictions, len(dataset), "gpu")
    if not gathered or not all(gathered):  # Only the first rank receives them.
        return None
    probabilities = torch.stack([prediction[0] for prediction in gathered])
    labels = torch.tensor([prediction[1] for prediction in gathered])
    runner.call_hook("after_final_validation", probabilities=probabilities, labels=labels)
    model = runner.unwrapped_model
    if contract.is_multi_label(model) or isinstance(model, BaseRetriever):  # It has no softmax.
        return None
    # The 'val' split of a stock dataset is often the one that results are reported on.
    if not isinstance(dataset, IndexedDataset) or dataset.split != "val":
        return None
    # Log-probabilities equal the logits up to a constant in each row.
    return calibrate_temperature(probabilities.double().clamp_min(1e-45).log(), labels)


def _is_fine_tuned_closed_form_fit(runner: FineGrainedRunner) -> bool:
    loop = runner.train_loop
    has_val_images = bool(runner.record.metadata.images.val)
    return isinstance(loop, TwoStageTrainLoop) and loop.direct_fit and has_val_images


def _refit_ood_detector(runner: FineGrainedRunner) -> dict[str, Any]:
    """Index the fine-tuned embeddings, and set the threshold on the validation images."""
    loop: Any = runner.train_loop
    model = runner.unwrapped_model
    images = runner.record.metadata.images
    loop.extractor.clear_cache()
    detector = fit_ood_detector(
        loop.extractor.extract_embeddings(images.train, "Reading the training images again"),
        loop.extractor.extract_embeddings(images.val, "Reading the validation images again"),
        contract.copy_linear_classifier(model),
        contract.get_part_widths(model),
    )
    return dict(vars(detector))


def _describe_fine_tuning_gain(runner: FineGrainedRunner, score: Score) -> list[str]:
    loop: Any = runner.train_loop
    frozen_top1 = runner.record.state.top1_by_epoch.get(loop.stage1_epochs)
    if frozen_top1 is None or TOP_1 not in score.metrics:
        return []
    gain = score.metrics[TOP_1] - frozen_top1
    return [
        f"Before fine-tuning, top-1 on the same {score.image_count} held-out images was "
        f"{frozen_top1:.1f}, so fine-tuning changed it by {gain:+.1f}."
    ]
