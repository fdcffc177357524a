"""The stored formats: checkpoints, model directories and work dirs."""

from .checkpoint import Checkpoint, read_checkpoint
from .metadata import (
    TRAINING_CONFIG_KEYS,
    EvaluationResult,
    ModelMetadata,
    ModelRecord,
    TrainingImages,
    TrainingState,
    get_dataset_config,
)
from .work_dir import WorkDir

__all__ = [
    "TRAINING_CONFIG_KEYS",
    "Checkpoint",
    "EvaluationResult",
    "ModelMetadata",
    "ModelRecord",
    "TrainingImages",
    "TrainingState",
    "WorkDir",
    "get_dataset_config",
    "read_checkpoint",
]
