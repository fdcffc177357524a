"""Training: the runner with its loop and hooks, and the validation of a run's config."""

from .hooks import (
    CheckpointMatchHook,
    ClassifierCheckHook,
    DataCheckHook,
    DumpMetricsHook,
    FitReductionHook,
    SafeCheckpointHook,
    TensorCoreHook,
    ValidationRecordHook,
)
from .optimizers import MixedPrecisionOptimWrapper
from .runners import FineGrainedRunner, TwoStageTrainLoop
from .schedulers import WarmUpCosineLR

__all__ = [
    "CheckpointMatchHook",
    "ClassifierCheckHook",
    "DataCheckHook",
    "DumpMetricsHook",
    "FineGrainedRunner",
    "FitReductionHook",
    "MixedPrecisionOptimWrapper",
    "SafeCheckpointHook",
    "TensorCoreHook",
    "TwoStageTrainLoop",
    "ValidationRecordHook",
    "WarmUpCosineLR",
]
