"""The training loop: first the classifier alone, then everything."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from mmengine.hooks import EMAHook
from mmengine.optim import build_optim_wrapper
from mmengine.runner import EpochBasedTrainLoop, Runner, ValLoop, set_random_seed
from mmpretrain.registry import LOOPS
from torch import nn
from torch.utils.data import DataLoader

from ...checkpoints import EvaluationResult
from ...checkpoints.migrations.format_1 import remove_obsolete_cache
from ...evaluation.class_prior import ClassPrior
from ...features import FeatureExtractor, find_cache_obstacle
from ...features.cache import get_cache_directory
from ...features.extractor import FeatureType
from ...models import contract
from ...utils.errors import UserError
from .. import feature_steps
from ..config import RUNNER_TYPE, get_reduction_options
from ..fast_path import patch_fused_sgd
from ..feature_steps import FeatureBatches, FeatureValLoop
from ..hooks.data_hooks import FitReductionHook
from ..seeded_loader import SeededLoader, derive_seed
from .device_runner import DeviceRunner

if TYPE_CHECKING:
    from .runner import FineGrainedRunner


@LOOPS.register_module()
class TwoStageTrainLoop(EpochBasedTrainLoop):
    """Trains ``head.fc`` on a frozen network in stage 1, and the whole model in stage 2.

    The config's ``optim_wrapper.optimizer`` and ``param_scheduler`` are stage 2's, and the
    schedulers count from its start.

    Args:
        runner: Supplied by the runner.
        dataloader: Supplied by the runner.
        max_epochs: Both stages together. At or below ``stage1_epochs`` there is no stage 2.
        stage1_epochs: 0 skips stage 1.
        stage1_optimizer: The config of stage 1's optimiser, whose learning rate stays constant.
        cache: Compute each of stage 1's embeddings once, where that gives the same result.
        cache_dir: Keep the cache below this directory instead of the work dir.
        val_begin: The first epoch that may be validated.
        val_interval: Validate every so many epochs, and at the end of each stage.
        direct_fit: Replace all of stage 1's epochs by a closed-form ridge fit. The embeddings then
            stay cached, so that the next run extracts only those of new images.
        class_prior: The class frequencies that the closed-form fit expects among new images:
            ``'equal'``, ``'training'`` for those of the training images, or one for each name.
            None means ``'equal'``, or ``'training'`` if the loss has a ``class_weight``.
        use_names: False disables the zero-shot prior from the text embeddings of the class names.
    """

    runner_type = RUNNER_TYPE
    runner: "FineGrainedRunner"

    def __new__(cls, runner: Runner, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(runner, DeviceRunner):
            return super().__new__(cls)
        if isinstance(dataloader, list) and contract.get_linear_classifier(runner.model) is None:
            return _SchedulePreviewLoop(runner, dataloader, *args, **kwargs)
        raise UserError(
            f"TwoStageTrainLoop needs FineGrainedRunner, not {type(runner).__name__}: build the "
            "runner with Runner.from_cfg(cfg), or use train_cfg=dict(by_epoch=True, max_epochs=N)"
        )

    def __init__(
        self,
        runner: "FineGrainedRunner",
        dataloader: DataLoader | dict,
        max_epochs: int,
        stage1_epochs: int,
        stage1_optimizer: dict | None = None,
        cache: bool = True,
        cache_dir: str | None = None,
        val_begin: int = 1,
        val_interval: int = 1,
        direct_fit: bool = False,
        class_prior: ClassPrior | None = None,
        use_names: bool = True,
    ) -> None:
        if max_epochs < 1 or stage1_epochs < 0 or val_interval < 1:
            raise UserError(
                "train_cfg needs max_epochs >= 1, stage1_epochs >= 0 and val_interval >= 1, "
                f"not {max_epochs}, {stage1_epochs} and {val_interval}"
            )
        super().__init__(runner, dataloader, max_epochs, val_begin, val_interval)
        self.stage1_epochs = min(stage1_epochs, max_epochs)
        self.stage2_epochs = max_epochs - self.stage1_epochs
        self.direct_fit = direct_fit and self.stage1_epochs > 0
        self.class_prior = class_prior
        self.use_names = use_names
        self.stage: int | None = None
        self._cache_directory = get_cache_directory(runner.plan.work_dir.directory, cache_dir)
        self.extractor = FeatureExtractor(
            runner.unwrapped_model,
            runner.record.metadata,
            self._cache_directory if cache else None,
            runner.shared_cache_directory,
            **get_reduction_options(runner.cfg),
        )
        self._feature_type: FeatureType | None = None
        self._image_batches = SeededLoader(self.dataloader)
        self._stage1_wrapper = self._build_stage1_wrapper(stage1_optimizer)
        self._stage2_optimizers: tuple[Any, Any] | None = None
        _set_scheduler_ends(runner, self.stage2_epochs, len(self.dataloader))

    def _build_stage1_wrapper(self, optimizer: dict | None) -> Any:
        runner: Any = self.runner
        if not self.stage1_epochs:
            return None
        classifier = contract.get_linear_classifier(runner.unwrapped_model)
        if classifier is None:
            raise UserError(
                "stage 1 trains model.head.fc, which this model lacks: "
                "set train_cfg.stage1_epochs=0"
            )
        if self.direct_fit:
            optimizer = {"type": "SGD", "lr": 0.0}  # It never steps, but a checkpoint needs one.
        if optimizer is None:
            raise UserError("stage 1 needs an optimiser: set train_cfg.stage1_optimizer")
        # Accumulation and clipping apply to both stages, and per-parameter settings to stage 2.
        stage2_keys = ("constructor", "paramwise_cfg")
        config = {
            key: value for key, value in runner.optim_wrapper.items() if key not in stage2_keys
        }
        config["optimizer"] = optimizer
        config = runner.fast_path.configure_optim_wrapper(config, allow_mixed=False)
        wrapper = patch_fused_sgd(build_optim_wrapper(classifier, config))
        runner.scale_lr(wrapper, runner.auto_scale_lr)
        return wrapper

    def select_stage(self, stage: int) -> None:
        """Give the runner that stage's optimiser and schedulers, to log, save and restore."""
        runner = self.runner
        if self._stage2_optimizers is None:
            self._stage2_optimizers = (runner.optim_wrapper, runner.param_schedulers)
        self.stage = stage
        runner.update_state(stage=stage)
        optimizers = (self._stage1_wrapper, []) if stage == 1 else self._stage2_optimizers
        runner.optim_wrapper, runner.param_schedulers = optimizers

    def run(self) -> nn.Module:
        self.runner.call_hook("before_train")
        remove_obsolete_cache(self._cache_directory)
        # A checkpoint is saved before its epoch's validation, which may have been interrupted.
        if self.epoch and self.epoch not in self.runner.record.state.top1_by_epoch:
            self._validate_if_due(self.runner.val_loop)
        if self.stage != 2:
            self._run_stage(1, self.stage1_epochs)
        self._run_stage(2, self.max_epochs)
        self._image_batches.close()
        self.runner.call_hook("after_train")
        return self.runner.model

    def build_feature_batches(self, loader: DataLoader, name: str) -> FeatureBatches | None:
        """Return a loader's batches as cached features, if this stage and its dataset allow that.

        Args:
            loader: The image loader.
            name: ``'training'``, ``'validation'`` or ``'test'``.
        """
        if self._feature_type is None:
            return None
        preprocessor = self.runner.unwrapped_model.data_preprocessor
        obstacle = find_cache_obstacle(loader.dataset, preprocessor, name == "training")
        if obstacle is None:
            title = f"Reading the {name} images"
            return FeatureBatches(loader, self.extractor, self._feature_type, title)
        if self.extractor.cache_directory and self._feature_type == "embeddings":
            self.runner.logger.warning(f"Stage 1 runs uncached on the {name} images: {obstacle}.")
        return None

    def clear_cache(self) -> None:
        """Delete the cached features, except a closed-form fit's, which the next run can reuse."""
        self.extractor.clear_cache(keep_embeddings=self.direct_fit and self.stage == 1)
        self._feature_type = None

    def _run_stage(self, stage: int, last_epoch: int) -> None:
        if self.epoch >= last_epoch or self.stop_training:
            return
        runner: Any = self.runner
        model = runner.unwrapped_model
        if stage == 1:
            self._feature_type = "embeddings"
            FitReductionHook().before_train(runner)  # A config may lack this hook.
            feature_steps.initialize_batch_norms(model, self.dataloader, runner.seed)
        else:
            if self.stage == 1:
                self.clear_cache()
            runner.set_evaluation(EvaluationResult())  # It describes weights that will now change.
            is_frozen = getattr(model.backbone, "frozen", False)
            self._feature_type = "maps" if is_frozen and self.extractor.shares_maps else None
        self.select_stage(stage)
        if stage == 1 and self.direct_fit:
            self._run_closed_form_fit()
            return

        runner.model.zero_grad()
        last_iter = self.iter + (last_epoch - self.epoch) * len(self.dataloader)
        runner.optim_wrapper.initialize_count_status(runner.model, self.iter, last_iter)
        group = runner.optim_wrapper.param_groups[0]
        runner.logger.info(
            f"Stage {stage}, epochs {self.epoch + 1} to {last_epoch}: training "
            f"{'the classifier' if stage == 1 else 'everything'} at learning rate {group['lr']:g}, "
            f"weight decay {group.get('weight_decay', 0):g}."
        )
        batches = self.build_feature_batches(self.dataloader, "training") or self._image_batches
        val_loop = self._build_stage_val_loop()
        while self.epoch < last_epoch and not self.stop_training:
            self._run_epoch(batches)
            self._validate_if_due(val_loop)

    def _run_closed_form_fit(self) -> None:
        runner = self.runner
        runner.logger.info("Stage 1: fitting the classifier in closed form.")
        runner.call_hook("fit_classifier")
        for hook in runner.hooks:
            if isinstance(hook, EMAHook):  # It averages over optimiser steps, and there were none.
                hook.ema_model.module.load_state_dict(runner.unwrapped_model.state_dict())
        # The fit counts as stage 1's last epoch, so that hooks save it and stage 2 follows it.
        self._epoch = self.stage1_epochs - 1
        self._iter = self.stage1_epochs * len(self.dataloader)
        runner.call_hook("before_train_epoch")
        runner.call_hook("after_train_epoch")
        self._epoch += 1
        self._validate_if_due(self._build_stage_val_loop())

    def _build_stage_val_loop(self) -> Any:
        loop = self.runner.val_loop
        if type(loop) is not ValLoop:  # A subclass may validate in a way that needs the images.
            return loop
        batches: Any = self.build_feature_batches(loop.dataloader, "validation")
        return FeatureValLoop(self.runner, batches, loop.evaluator) if batches else loop

    def _validate_if_due(self, val_loop: Any) -> None:
        is_stage_end = self.epoch in (self.stage1_epochs, self.max_epochs)
        is_due = self.epoch % self.val_interval == 0 or is_stage_end
        if val_loop is not None and is_due and self.epoch >= self.val_begin:
            val_loop.run()

    def _run_epoch(self, batches: FeatureBatches | SeededLoader) -> None:
        runner = self.runner
        # Seeding each epoch makes a resumed run equal to an uninterrupted one.
        batches.seed = (runner.seed, self.epoch, runner.rank)
        set_random_seed(derive_seed(*batches.seed))
        runner.call_hook("before_train_epoch")
        runner.model.train(self.stage == 2)
        inputs: Iterable[dict] = batches
        if self.stage == 1 and batches is self._image_batches:
            model = runner.unwrapped_model
            inputs = (feature_steps.to_embedding_batch(model, batch) for batch in batches)
        for idx, batch in enumerate(inputs):
            self.run_iter(idx, batch)
        runner.call_hook("after_train_epoch")
        self._epoch += 1

    def run_iter(self, idx: int, data_batch: Any) -> None:
        if not feature_steps.is_feature_batch(data_batch):
            super().run_iter(idx, data_batch)
            return
        runner: Any = self.runner
        runner.call_hook("before_train_iter", batch_idx=idx, data_batch=data_batch)
        model = runner.unwrapped_model
        outputs = feature_steps.run_train_step(model, data_batch, runner.optim_wrapper)
        runner.call_hook("after_train_iter", batch_idx=idx, data_batch=data_batch, outputs=outputs)
        self._iter += 1


class _SchedulePreviewLoop(EpochBasedTrainLoop):
    """Steps through both stages' learning rates, for MMPretrain's ``vis_scheduler.py``.

    That tool gives a stock runner a placeholder model, and a list of integers as its data loader.
    """

    def __init__(
        self,
        runner: Runner,
        dataloader: Any,
        max_epochs: int,
        stage1_epochs: int,
        stage1_optimizer: dict | None = None,
        direct_fit: bool = False,
        **_data_options: Any,
    ) -> None:
        self.stage1_epochs = 0 if direct_fit else min(stage1_epochs, max_epochs)
        stage2_epochs = max(max_epochs - stage1_epochs, 0)
        super().__init__(runner, dataloader, self.stage1_epochs + stage2_epochs)
        self._stage1_optimizer = stage1_optimizer
        _set_scheduler_ends(runner, stage2_epochs, len(dataloader))

    def run_epoch(self) -> None:
        runner = self.runner
        stage2_optimizers = (runner.optim_wrapper, runner.param_schedulers)
        if self.epoch < self.stage1_epochs:
            runner.optim_wrapper = runner.build_optim_wrapper({"optimizer": self._stage1_optimizer})
            runner.param_schedulers = []
        super().run_epoch()
        runner.optim_wrapper, runner.param_schedulers = stage2_optimizers


def _set_scheduler_ends(runner: Runner, stage2_epochs: int, batch_count: int) -> None:
    """End the schedules with stage 2. The runner would end them after ``max_epochs``."""
    schedulers = runner.param_schedulers or []
    if not stage2_epochs or not schedulers:
        runner.param_schedulers = []
        return
    for scheduler in [schedulers] if isinstance(schedulers, dict) else schedulers:
        if isinstance(scheduler, dict):
            steps_per_epoch = 1 if scheduler.get("by_epoch", True) else batch_count
            scheduler.setdefault("end", stage2_epochs * steps_per_epoch)
