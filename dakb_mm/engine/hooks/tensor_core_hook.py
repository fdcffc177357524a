"""Lets float32 matrix products use tensor cores."""

from contextlib import ExitStack

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from ...utils.devices import enable_tf32_matmul


@HOOKS.register_module()
class TensorCoreHook(Hook):
    """Enables TF32 for a run on a GPU, unless its precision is ``'full'``."""

    def __init__(self) -> None:
        self._settings = ExitStack()

    def before_run(self, runner: Runner) -> None:
        is_cuda = next(runner.model.parameters()).is_cuda
        if is_cuda and runner.cfg.get("precision") != "full":
            self._settings.enter_context(enable_tf32_matmul())

    def after_run(self, runner: Runner) -> None:
        self._settings.close()
