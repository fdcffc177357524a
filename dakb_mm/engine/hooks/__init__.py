"""Registered hooks."""

from .checkpoint_hooks import CheckpointMatchHook, SafeCheckpointHook
from .classifier_hook import ClassifierCheckHook
from .data_hooks import DataCheckHook, FitReductionHook
from .logging_hooks import DumpMetricsHook, ValidationRecordHook
from .tensor_core_hook import TensorCoreHook

__all__ = [
    "CheckpointMatchHook",
    "ClassifierCheckHook",
    "DataCheckHook",
    "DumpMetricsHook",
    "FitReductionHook",
    "SafeCheckpointHook",
    "TensorCoreHook",
    "ValidationRecordHook",
]
