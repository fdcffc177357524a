"""Mean per-class accuracy, the metric that FGVC-Aircraft prescribes."""

from collections.abc import Sequence

import numpy as np
from mmengine.evaluator import BaseMetric
from mmpretrain.registry import METRICS

from ..functional.intervals import compute_mean_class_accuracy


@METRICS.register_module()
class MeanClassAccuracy(BaseMetric):
    """Top-1 accuracy in per cent, averaged over classes.

    A class with no images in the split is ignored, where MMPretrain's macro recall counts it as 0.
    """

    default_prefix = "accuracy"

    def process(self, data_batch: object, data_samples: Sequence[dict]) -> None:
        """Record the label and the predicted class of each sample in a batch."""
        for sample in data_samples:
            # As in MMPretrain's Accuracy, since a sigmoid head's pred_label has any length.
            scores = sample.get("pred_score")
            prediction = sample["pred_label"] if scores is None else scores.argmax()
            self.results.append((int(sample["gt_label"]), int(prediction)))

    def compute_metrics(self, results: list[tuple[int, int]]) -> dict[str, float]:
        """Compute ``mean_per_class`` from the recorded (label, prediction) pairs."""
        labels, predictions = np.array(results).T
        return {"mean_per_class": compute_mean_class_accuracy(labels, labels == predictions).value}
