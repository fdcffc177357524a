"""Hooks that read the training data before the first step."""

from typing import TYPE_CHECKING

from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from ...checkpoints.work_dir import SPLIT_FILE
from ...datasets.base import IndexedDataset
from ...features.reduction import MAX_REDUCTION_IMAGES, fit_reductions
from ..config import RUNNER_TYPE
from ..data import describe_datasets, validate_datasets
from ..seeded_loader import fork_rng
from .logging_hooks import ESSENTIAL

if TYPE_CHECKING:
    from ..runners import FineGrainedRunner


@HOOKS.register_module()
class DataCheckHook(Hook):
    """Logs how the data was read, and validates the images of stock datasets too."""

    runner_type = RUNNER_TYPE

    def before_run(self, runner: "FineGrainedRunner") -> None:
        datasets = runner.plan.datasets
        # Planning has validated our own datasets.
        stock = {
            split: dataset
            for split, dataset in datasets.items()
            if not isinstance(dataset, IndexedDataset)
        }
        validate_datasets(stock, runner.cfg.model)
        runner.logger.info(describe_datasets(datasets), extra=ESSENTIAL)
        if getattr(datasets.get("val"), "split", None) == "test":
            runner.logger.info("Validation only monitors the test split. To tune, set a holdout.")
        if runner.plan.is_training and runner.plan.has_holdout:
            runner.logger.info(f"The training and validation images are listed in {SPLIT_FILE}.")


@HOOKS.register_module()
class FitReductionHook(Hook):
    """Fits a new ``head.reduction`` to a sample of training images, before the first step.

    Args:
        max_images: Use a seeded sample of at most this many training images.
    """

    priority = "HIGH"  # Run before an EMAHook copies the weights.

    def __init__(self, max_images: int = MAX_REDUCTION_IMAGES) -> None:
        self.max_images = max_images

    def before_train(self, runner: Runner) -> None:
        # The closed-form fit does this itself, on images from the test pipeline.
        if runner.iter or getattr(runner.train_loop, "direct_fit", False):
            return
        model = runner.model.module if is_model_wrapper(runner.model) else runner.model
        dataset = runner.train_dataloader.dataset
        with fork_rng(runner.seed):
            lines = fit_reductions(
                model,
                lambda index: dataset[index]["inputs"],
                len(dataset),
                self.max_images,
                runner.seed,
            )
        for line in lines:
            runner.logger.info(line)
