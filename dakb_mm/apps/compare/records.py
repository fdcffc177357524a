"""Measures one run of a comparison, and stores the result as JSON."""

import json
import math
import statistics
import timeit
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.hooks import Hook
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from ...datasets.base import get_image_records
from ...features.batching import normalize_crops
from ...models import DualAttention
from ...models.contract import Classifier, list_necks
from ...utils.devices import read_synchronized_clock
from ...utils.files import write_text_atomically


class ModelCost(NamedTuple):
    """A model's size, and its cost for one image.

    A FLOP is one multiplication or one addition. The classifier is ``head.fc``. The field names
    are CSV columns, and the field order is stored in ``record.json``.
    """

    parameters: int
    classifier_parameters: int
    flops: int
    classifier_flops: int
    milliseconds: float


@dataclass
class RunRecord:
    """The measurements of one run.

    Attributes:
        is_correct: Whether each evaluation image was classified correctly. The keys derive from
            the file's content, so they survive a rename.
        labels: The class index of each evaluation image, under the same keys.
        training_seconds: The training time, excluding the extraction of shared features.
        gate_range: The mean range of the attention gate within an image, if the neck has a gate.
        cost: The model's size and inference cost.
    """

    is_correct: dict[str, bool]
    labels: dict[str, int]
    training_seconds: float
    gate_range: float | None
    cost: ModelCost

    def save(self, path: Path) -> None:
        """Write the record to a JSON file, atomically."""
        stored = {
            "hits": self.is_correct,
            "labels": self.labels,
            "training_seconds": self.training_seconds,
            "gate_range": self.gate_range,
            "cost": self.cost,
        }
        write_text_atomically(path, json.dumps(stored))

    @classmethod
    def load(cls, path: Path) -> "RunRecord":
        """Read a record that ``save`` wrote."""
        stored = json.loads(path.read_text(encoding="utf-8"))
        cost = ModelCost(*stored["cost"])
        return cls(
            stored["hits"], stored["labels"], stored["training_seconds"], stored["gate_range"], cost
        )


class RecordHook(Hook):
    """Builds a run's ``record`` when its final model is evaluated.

    Args:
        model: The model being trained, without a distributed wrapper.
    """

    record: RunRecord

    def __init__(self, model: Classifier) -> None:
        self._gate_ranges: list[float] = []
        self._handle = None
        neck = next((neck for neck in list_necks(model) if isinstance(neck, DualAttention)), None)
        if neck is not None:
            self._handle = neck.register_forward_pre_hook(self._record_gate_ranges)

    def _record_gate_ranges(self, neck: DualAttention, inputs: tuple[tuple[Tensor, ...]]) -> None:
        if not neck.training:
            low, high = torch.aminmax(neck.compute_gain(inputs[0][-1]).flatten(1), dim=1)
            self._gate_ranges += (high - low).tolist()

    def after_train(self, runner: Any) -> None:
        """Discard the gate ranges of forward passes before the final evaluation."""
        self._gate_ranges.clear()

    def after_final_validation(self, runner: Any, probabilities: Tensor, labels: Tensor) -> None:
        """Build ``record`` from the ``(N, classes)`` probabilities and the ``(N,)`` labels."""
        if self._handle is not None:
            self._handle.remove()
        dataset = runner.plan.datasets["val"]
        model = runner.unwrapped_model
        occurrences = Counter[str]()
        keys = []
        for sample in get_image_records(dataset):
            digest = sample.identity.digest
            occurrences[digest] += 1
            keys.append(f"{digest} {occurrences[digest]}")
        self.record = RunRecord(
            dict(zip(keys, (probabilities.argmax(1) == labels).tolist(), strict=True)),
            dict(zip(keys, labels.tolist(), strict=True)),
            runner.record.state.training_seconds,
            statistics.fmean(self._gate_ranges) if self._gate_ranges else None,
            measure_model_cost(model, normalize_crops(model, [dataset[0]["inputs"]])),
        )


def _count_eigh_flops(shape: torch.Size, *_args: object, **_kwargs: object) -> int:
    """Return the usual estimate for eigenvalues and eigenvectors: 9 n^3 for each matrix."""
    return 9 * math.prod(shape) * shape[-1]


def _count_attention_flops(
    query: torch.Size, key: torch.Size, value: torch.Size, *_args: object, **_kwargs: object
) -> int:
    return sdpa_flop_count(query, key, value)


# The operators that torch's FlopCounterMode does not count.
_EXTRA_FLOP_FORMULAS = {
    torch.ops.aten._linalg_eigh: _count_eigh_flops,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _count_attention_flops,
}


@torch.no_grad()
def measure_model_cost(model: torch.nn.Module, image: Tensor) -> ModelCost:
    """Count a model's parameters and FLOPs, and time its forward pass.

    Args:
        model: A classifier in eval mode.
        image: A normalised batch of shape ``(1, 3, H, W)``.

    Returns:
        The counts, with the classifier's part of each, and the median time.
    """
    classifier = getattr(model.head, "fc", None) or torch.nn.Identity()
    with FlopCounterMode(display=False, custom_mapping=_EXTRA_FLOP_FORMULAS) as counter:
        model(image)
    by_module = counter.get_flop_counts()
    return ModelCost(
        sum(weight.numel() for weight in model.parameters()),
        sum(weight.numel() for weight in classifier.parameters()),
        counter.get_total_flops(),
        sum(sum(flops.values()) for name, flops in by_module.items() if name.endswith("head.fc")),
        1e3
        * statistics.median(
            timeit.repeat(lambda: model(image), timer=read_synchronized_clock, number=1)
        ),
    )
