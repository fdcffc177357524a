"""The runner and its training loop."""

from .runner import FineGrainedRunner
from .two_stage_loop import TwoStageTrainLoop

__all__ = ["FineGrainedRunner", "TwoStageTrainLoop"]
