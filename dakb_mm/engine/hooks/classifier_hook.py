"""The hook that matches the linear classifier to the loaded weights and to the learning rates."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS
from torch import nn

from ...models import KernelBilinearPooling, contract
from ...models.utils.linear import PLAIN_LINEAR_MIN_LR, StandardizedLinear, fold_standardization
from ...models.utils.standardization import Standardization
from ...utils.errors import UserError
from ...utils.registry import flatten_config, is_dakb_class
from ..config import RUNNER_TYPE, get_stage_lengths
from ..policy import diff_configs

if TYPE_CHECKING:
    from ..runners import FineGrainedRunner

# Below these learning rates, a plain classifier of unit-norm descriptors stays near chance. Other
# optimisers, such as Adadelta and LARS, have other scales and are not checked.
_MIN_PLAIN_LR_BY_OPTIMIZER = {"SGD": 0.1, "Adam": 1e-3, "AdamW": 1e-3}
_CLASSIFIER_PREFIX = "head.fc."
_CLASSIFIER_SOURCE_KEYS = ("pretrained", "init_cfg.checkpoint", "head.init_cfg.checkpoint")


class _LearningRate(NamedTuple):
    """The classifier's peak learning rate in one stage, and the optimiser config that sets it."""

    value: float
    optimizer_type: str
    section: str
    name: str

    @property
    def key(self) -> str:
        return f"{self.section}.{self.name}.lr"


@HOOKS.register_module()
class ClassifierCheckHook(Hook):
    """Adapts the classifier of ``load_from``, and refuses a learning rate that does not suit it."""

    runner_type = RUNNER_TYPE

    def before_run(self, runner: "FineGrainedRunner") -> None:
        plan = runner.plan
        if not plan.is_training or runner.iter:  # ``val`` calls this again after training.
            return
        if plan.checkpoint and not plan.is_resuming:
            _discard_classifier_of_other_classes(runner)
        classifier = contract.get_linear_classifier(runner.unwrapped_model)
        if not isinstance(classifier, nn.Linear):
            return
        gain = float(classifier.gain) if isinstance(classifier, StandardizedLinear) else 1.0
        if plan.checkpoint and not plan.is_resuming:
            weights = _get_stored_weights(runner)
            # Loading converts a plain classifier to the configured gain.
            for prefix in (_CLASSIFIER_PREFIX, f"module.{_CLASSIFIER_PREFIX}"):
                if weights.get(f"{prefix}gain", gain) != gain:
                    fold_standardization(weights, prefix)

        learning_rates = list(_list_learning_rates(runner, classifier))
        is_standardized = gain != 1
        has_unit_norm_input = _has_unit_norm_input(runner)
        module_key = "model.head"
        necks = contract.list_necks(runner.unwrapped_model)
        if necks and isinstance(necks[-1], KernelBilinearPooling):
            is_standardized = isinstance(necks[-1].standardization, Standardization)
            has_unit_norm_input = True
            is_list = necks[-1] is not contract.get_neck(runner.unwrapped_model)
            module_key = f"model.neck.{len(necks) - 1}" if is_list else "model.neck"
        if is_standardized:
            _refuse_high_learning_rates(runner, learning_rates, module_key)
        elif has_unit_norm_input and not _starts_trained(runner, classifier):
            _refuse_low_learning_rates(learning_rates, module_key)


def _get_stored_weights(runner: Any) -> dict:
    """Return the state dict that the runner will load. ``Checkpoint.weights`` is only a copy."""
    content = runner.plan.checkpoint.content
    return content.get("state_dict", content)


def _discard_classifier_of_other_classes(runner: Any) -> None:
    checkpoint = runner.plan.checkpoint
    has_linear_classifier = contract.get_linear_classifier(runner.unwrapped_model) is not None
    prefix = _CLASSIFIER_PREFIX if has_linear_classifier else "head."
    weights = _get_stored_weights(runner)
    names = [name for name in weights if name.removeprefix("module.").startswith(prefix)]
    classes = runner.record.metadata.classes
    stored_classes = checkpoint.record.metadata.classes if checkpoint.record else ()
    if not names or not classes or stored_classes == classes:
        return
    module_name = prefix.removesuffix(".")
    if not stored_classes:
        runner.logger.warning(
            f"{checkpoint.path} stores no class names: if its {module_name} has a matching shape, "
            "it is loaded as a classifier of this dataset's classes."
        )
        return
    for name in names:
        del weights[name]
    runner.logger.warning(
        f"The classes of {checkpoint.path} differ from this dataset's, in name or order, so "
        f"{module_name} is not loaded and starts untrained."
    )


def _list_learning_rates(runner: Any, classifier: nn.Linear) -> Iterator[_LearningRate]:
    """Yield the classifier's learning rate in each stage that has an optimiser of a known type."""
    train_cfg = runner.cfg.train_cfg
    stage1_length, stage2_length = get_stage_lengths(train_cfg)
    config = train_cfg.get("stage1_optimizer") or {}
    is_known = config.get("type") in _MIN_PLAIN_LR_BY_OPTIMIZER
    if stage1_length and is_known and "lr" in config and not train_cfg.get("direct_fit"):
        yield _LearningRate(config["lr"], config["type"], "train_cfg", "stage1_optimizer")

    optimizer: Any = getattr(runner.optim_wrapper, "optimizer", None)
    optimizer_type = type(optimizer).__name__
    if not stage2_length or optimizer_type not in _MIN_PLAIN_LR_BY_OPTIMIZER:
        return
    for group in optimizer.param_groups:
        if any(parameter is classifier.weight for parameter in group["params"]):
            # A warm-up scheduler has already lowered ``lr``.
            peak = max(group.get(key, 0) for key in ("lr", "initial_lr", "max_lr"))
            yield _LearningRate(peak, optimizer_type, "optim_wrapper", "optimizer")


def _has_unit_norm_input(runner: Any) -> bool:
    """Our heads that can standardise have L2-normalised descriptors. A custom head may not."""
    head = runner.unwrapped_model.head
    can_standardize = hasattr(head, "standardize") or isinstance(head.fc, StandardizedLinear)
    return can_standardize and is_dakb_class(type(head))


def _starts_trained(runner: Any, classifier: nn.Linear) -> bool:
    """Return whether a checkpoint or the closed-form fit supplies the classifier's weights."""
    checkpoint = runner.plan.checkpoint
    weight = checkpoint.weights.get(f"{_CLASSIFIER_PREFIX}weight") if checkpoint else None
    is_loaded = weight is not None and weight.shape == classifier.weight.shape
    model_values = dict(flatten_config(runner.cfg.model))
    has_source = any(model_values.get(key) for key in _CLASSIFIER_SOURCE_KEYS)
    return is_loaded or has_source or getattr(runner.train_loop, "direct_fit", False)


def _refuse_high_learning_rates(
    runner: Any, learning_rates: list[_LearningRate], module_key: str
) -> None:
    record = runner.plan.stored_record
    stored_config = record.metadata.training_config if record else {}
    for rate in learning_rates:
        # A resumed run may always keep the optimiser that it was started with.
        stored = (stored_config.get(rate.section) or {}).get(rate.name)
        is_changed = stored and diff_configs(stored, runner.cfg[rate.section].get(rate.name))
        if rate.value >= PLAIN_LINEAR_MIN_LR and (is_changed or not runner.plan.is_resuming):
            raise UserError(
                f"a learning rate of {rate.value:g} is for a plain classifier, and this head "
                f"standardises its input: set {module_key}.standardize=False, or lower {rate.key}"
            )


def _refuse_low_learning_rates(learning_rates: list[_LearningRate], module_key: str) -> None:
    too_low = [
        rate
        for rate in learning_rates
        if 0 < rate.value < _MIN_PLAIN_LR_BY_OPTIMIZER[rate.optimizer_type]
    ]
    if too_low and too_low == learning_rates:
        rate = too_low[0]
        raise UserError(
            f"an untrained plain classifier stays near chance with {rate.optimizer_type} at a "
            f"learning rate of {rate.value:g} ({rate.key}): set {module_key}.standardize=True, or "
            "train it in stage 1 with SGD at a learning rate near 1"
        )
