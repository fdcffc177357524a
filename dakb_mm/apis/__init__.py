"""What the commands do, as functions: training, testing, inference and export."""

from ..engine.plan import RunResult
from .config import list_shipped_configs, load_config
from .hooks import ClosedFormFitHook, FinalizationHook
from .predictor import Prediction, Predictor
from .training import evaluate, train

__all__ = [
    "ClosedFormFitHook",
    "FinalizationHook",
    "Prediction",
    "Predictor",
    "RunResult",
    "evaluate",
    "list_shipped_configs",
    "load_config",
    "train",
]
