"""The option policy, as pure functions of configs."""

import copy

import pytest
from helpers import build_tiny_config
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import Config

from dakb_mm.apis import load_config
from dakb_mm.checkpoints import ModelMetadata, TrainingState
from dakb_mm.engine import policy
from dakb_mm.engine.config_keys import require_known_keys
from dakb_mm.engine.plan import resolve_training_config
from dakb_mm.engine.policy import (
    Action,
    Difference,
    RunContext,
    diff_configs,
    find_rule,
    reconcile_config,
    require_effective_overrides,
)
from dakb_mm.models.config import resolve_defaults
from dakb_mm.utils.errors import UserError

# The base config has two epochs in each stage.
IN_STAGE1 = {"state": TrainingState(1, 4, stage=1)}
AFTER_STAGE1 = {"state": TrainingState(2, 4, stage=1)}
IN_STAGE2 = {"state": TrainingState(3, 4, stage=2)}
FINISHED = {"state": TrainingState(4, 4, stage=2, is_finished=True)}
TESTING = {"is_test": True}
RESTARTING = {"is_restart": True}

SCHEDULER = {"param_scheduler": [{"type": "StepLR", "step_size": 1}]}
NO_STAGE1 = {"train_cfg.stage1_epochs": 0}
NO_STAGE2 = {"train_cfg.max_epochs": 2}
CLOSED_FORM = {"train_cfg.direct_fit": True}

LEARNING_RATE = "optim_wrapper.optimizer.lr"
STAGE1_LEARNING_RATE = "train_cfg.stage1_optimizer.lr"
HOLDOUT = "train_dataloader.dataset.holdout"
TRAIN_SCALE = "train_dataloader.dataset.pipeline.1.scale"
TEST_SCALE = "test_dataloader.dataset.pipeline.1.scale"


@pytest.fixture(scope="module")
def build_config():
    """A function that returns the base config with some options merged into it."""
    base = build_tiny_config("images", "run", {"model.head.num_classes": 3})

    def build(options):
        cfg = copy.deepcopy(base)
        cfg.merge_from_dict(copy.deepcopy(options))
        return cfg

    return build


def build_metadata(cfg):
    model_config = resolve_defaults({"data_preprocessor": {}, **cfg.model})
    return ModelMetadata(model_config, resolve_training_config(cfg))


# The key that differs, the config's options, the run's context, and the expected action.
RULE_CASES = [
    ("model.head.alpha", {}, TESTING, Action.REFUSE),
    ("model.head.alpha", {}, IN_STAGE1, Action.REFUSE),
    ("model.head.alpha", {}, RESTARTING, Action.REFUSE),
    (TEST_SCALE, {}, TESTING, Action.RESTORE),
    ("test_dataloader.dataset.decoding", {}, TESTING, Action.RESTORE),
    (TEST_SCALE, {"model.module": {"type": "ImageClassifier"}}, TESTING, Action.ALLOW),
    ("train_cfg.max_epochs", {}, TESTING, Action.REFUSE_OVERRIDE),
    (TRAIN_SCALE, {}, TESTING, Action.REFUSE_OVERRIDE),
    (LEARNING_RATE, {}, TESTING, Action.REFUSE_OVERRIDE),
    ("test_dataloader.batch_size", {}, TESTING, Action.ALLOW),
    ("randomness.seed", {}, TESTING, Action.ALLOW),
    (TRAIN_SCALE, {}, IN_STAGE2, Action.RESTORE),
    (TRAIN_SCALE, {}, RESTARTING, Action.RESTORE),
    (HOLDOUT, {}, RESTARTING, Action.ALLOW),
    (HOLDOUT, {}, IN_STAGE2, Action.RESTORE),
    ("val_dataloader.dataset.split", {}, IN_STAGE2, Action.RESTORE),
    ("test_dataloader.dataset.split", {}, IN_STAGE2, Action.ALLOW),
    ("train_dataloader.batch_size", SCHEDULER, IN_STAGE2, Action.REFUSE),
    ("train_dataloader.batch_size", SCHEDULER, IN_STAGE1, Action.ALLOW),
    ("train_dataloader.batch_size", {}, IN_STAGE2, Action.ALLOW),
    ("train_dataloader.dataset.data_root", SCHEDULER, IN_STAGE2, Action.ALLOW),
    ("train_cfg.val_interval", SCHEDULER, IN_STAGE2, Action.ALLOW),
    ("train_cfg.cache_dir", SCHEDULER, IN_STAGE2, Action.ALLOW),
    ("optim_wrapper.accumulative_counts", SCHEDULER, IN_STAGE2, Action.ALLOW),
    ("randomness.seed", {"randomness.seed": None}, IN_STAGE2, Action.ALLOW),
    ("randomness.seed", {}, IN_STAGE2, Action.REFUSE),
    ("train_cfg.stage1_epochs", {}, AFTER_STAGE1, Action.ALLOW),
    ("train_cfg.stage1_epochs", {"train_cfg.stage1_epochs": 1}, AFTER_STAGE1, Action.REFUSE),
    ("train_cfg.stage1_epochs", CLOSED_FORM, AFTER_STAGE1, Action.REFUSE),
    ("train_cfg.stage1_epochs", {}, IN_STAGE2, Action.REFUSE),
    ("train_cfg.direct_fit", CLOSED_FORM, IN_STAGE1, Action.REFUSE),
    (STAGE1_LEARNING_RATE, NO_STAGE1, IN_STAGE2, Action.ALLOW),
    (STAGE1_LEARNING_RATE, {}, IN_STAGE1, Action.RESET_OPTIMIZER),
    (STAGE1_LEARNING_RATE, {}, AFTER_STAGE1, Action.REFUSE),
    (LEARNING_RATE, SCHEDULER, IN_STAGE1, Action.ALLOW),
    (LEARNING_RATE, {}, IN_STAGE2, Action.RESET_OPTIMIZER),
    (LEARNING_RATE, SCHEDULER, IN_STAGE2, Action.REFUSE),
    (LEARNING_RATE, {}, FINISHED, Action.REFUSE),
    (LEARNING_RATE, {"train_cfg.max_epochs": 5}, FINISHED, Action.RESET_OPTIMIZER),
    ("auto_scale_lr.enable", {}, IN_STAGE1, Action.RESET_OPTIMIZER),
    ("param_scheduler.0.type", SCHEDULER, AFTER_STAGE1, Action.ALLOW),
    ("param_scheduler.0.type", SCHEDULER, IN_STAGE2, Action.REFUSE),
]
# The override, the config's options, the run's context, and the reason in the error message.
INEFFECTIVE_OVERRIDE_CASES = [
    (LEARNING_RATE, NO_STAGE2, {}, "has no stage 2"),
    ("param_scheduler", NO_STAGE2, {}, "has no stage 2"),
    ("precision", NO_STAGE2 | {"precision": "mixed"}, {}, "has no stage 2"),
    (STAGE1_LEARNING_RATE, NO_STAGE1, {}, "has no stage 1"),
    (STAGE1_LEARNING_RATE, CLOSED_FORM, {}, "has no optimiser"),
    ("train_cfg.class_prior", {}, {}, "has no closed-form fit"),
    ("train_cfg.use_names", CLOSED_FORM | NO_STAGE1, {}, "has no closed-form fit"),
    (HOLDOUT, {}, {"has_val_split": True}, "a validation split of its own"),
    ("optim_wrapper.paramwise_cfg.custom_keys.neck.lr_mult", {"model.neck": None}, {}, "no neck"),
]


@pytest.mark.parametrize(("key", "options", "context", "expected"), RULE_CASES)
def test_find_rule_selects_action(build_config, key, options, context, expected):
    assert find_rule(key, RunContext(build_config(options), **context)).action is expected


@pytest.mark.parametrize(("key", "options", "context", "reason"), INEFFECTIVE_OVERRIDE_CASES)
def test_ineffective_override_is_refused(build_config, key, options, context, reason):
    cfg = build_config(options)
    require_effective_overrides(RunContext(cfg, **context))
    with pytest.raises(UserError, match=f"`{key}` would change nothing, since .*{reason}"):
        require_effective_overrides(RunContext(cfg, [key], **context))


@pytest.mark.parametrize(
    ("key", "options", "context"),
    [
        (LEARNING_RATE, {}, {}),
        ("optim_wrapper.accumulative_counts", NO_STAGE2, {}),
        ("precision", {"precision": "mixed"}, {}),
        ("precision", NO_STAGE2 | {"precision": "full"}, {}),
        (STAGE1_LEARNING_RATE, NO_STAGE2, {}),
        ("train_cfg.class_prior", CLOSED_FORM, {}),
        (HOLDOUT, {}, {}),
        (HOLDOUT, {HOLDOUT: 0}, {"has_val_split": True}),
    ],
)
def test_effective_override_is_accepted(build_config, key, options, context):
    require_effective_overrides(RunContext(build_config(options), [key], **context))


def test_cases_cover_every_rule(build_config):
    covered = {
        find_rule(key, RunContext(build_config(options), **context))
        for key, options, context, _ in RULE_CASES
    }
    for key, options, context, reason in INEFFECTIVE_OVERRIDE_CASES:
        run = RunContext(build_config(options), **context)
        for rule in policy._POLICY:
            if reason in rule.message and key.startswith(rule.prefixes) and rule.condition(run):
                covered.add(rule)
    assert covered == set(policy._POLICY)


@pytest.mark.parametrize(
    ("stored", "changes", "context", "message"),
    [
        ({}, {"model.head.alpha": 0.7}, TESTING, "model.pth does not fit.*head.alpha was 0.5"),
        ({}, {"model.neck": None}, TESTING, "neck.type was"),
        ({}, {"model.head.alpha": 0.7}, IN_STAGE2, "head.alpha was 0.5"),
        ({}, SCHEDULER, IN_STAGE2, "param_scheduler.0.type"),
        ({}, {"randomness.seed": 5}, IN_STAGE2, "randomness.seed was 0"),
        ({}, {"train_cfg.stage1_epochs": 1}, IN_STAGE2, "stage1_epochs was 2"),
        ({}, {STAGE1_LEARNING_RATE: 0.1}, IN_STAGE2, "stage1_optimizer.lr was 1.0"),
        ({}, NO_STAGE2, IN_STAGE2, "at epoch 3, past the new end at 2"),
        (SCHEDULER, {"train_cfg.max_epochs": 9}, IN_STAGE2, "its schedule ends at 4, not 9"),
        (SCHEDULER, {"train_dataloader.batch_size": 8}, IN_STAGE2, "batch_size was 4"),
    ],
)
def test_reconcile_refuses_difference(build_config, stored, changes, context, message):
    run = RunContext(build_config(stored | changes), **context)
    with pytest.raises(UserError, match=message):
        reconcile_config(run, build_metadata(build_config(stored)), "model.pth")


@pytest.mark.parametrize(
    ("changes", "context", "resets_optimizer"),
    [
        ({}, FINISHED, False),
        ({"train_cfg.max_epochs": 9}, IN_STAGE2, False),
        ({"model.head.solver": "iterative"}, TESTING, False),
        ({"auto_scale_lr.base_batch_size": 8}, IN_STAGE2, False),
        ({LEARNING_RATE: 0.05}, IN_STAGE1, False),
        ({LEARNING_RATE: 0.05}, IN_STAGE2, True),
        ({STAGE1_LEARNING_RATE: 0.1}, IN_STAGE1, True),
        ({"auto_scale_lr.enable": True}, IN_STAGE2, True),
        ({HOLDOUT: 0.5}, FINISHED | RESTARTING, False),
    ],
)
def test_reconcile_keeps_allowed_change(build_config, changes, context, resets_optimizer):
    run = RunContext(build_config(changes), list(changes), **context)
    stored = build_metadata(build_config({}))
    assert reconcile_config(run, stored, "model.pth") is resets_optimizer
    differing_keys = {
        item.key for item in diff_configs(build_config(changes).to_dict(), run.cfg.to_dict())
    }
    assert not differing_keys & changes.keys()


@pytest.mark.parametrize(
    ("key", "value", "context"),
    [(TEST_SCALE, 64, TESTING), (TRAIN_SCALE, 64, IN_STAGE2), (HOLDOUT, 0.5, IN_STAGE2)],
)
def test_reconcile_restores_dataset_setting_unless_overridden(build_config, key, value, context):
    original = build_config({})
    stored = build_metadata(original)
    run = RunContext(build_config({key: value}), **context)
    assert not reconcile_config(run, stored, "model.pth")
    assert not diff_configs(stored.training_config, resolve_training_config(run.cfg))

    overridden = RunContext(build_config({key: value}), [key], **context)
    with pytest.raises(UserError, match=f"`{key}` contradicts the checkpoint"):
        reconcile_config(overridden, stored, "model.pth")
    edited = RunContext(build_config({key: value}), is_work_dir_config=True, **context)
    with pytest.raises(UserError, match="the config contradicts the checkpoint"):
        reconcile_config(edited, stored, "model.pth")


def test_reconcile_refuses_training_change_in_test_only_if_overridden(build_config):
    stored = build_metadata(build_config({}))
    cfg = build_config({"train_cfg.max_epochs": 9})
    assert not reconcile_config(RunContext(cfg, **TESTING), stored, "model.pth")
    with pytest.raises(UserError, match=r"`train_cfg\.max_epochs` is for training"):
        reconcile_config(RunContext(cfg, ["train_cfg.max_epochs"], **TESTING), stored, "model.pth")


def test_reconcile_fills_omitted_model_argument_from_checkpoint(build_config):
    stored = build_metadata(build_config({"model.head.eps": 0.25}))
    cfg = build_config({})
    assert "eps" not in cfg.model.head
    reconcile_config(RunContext(cfg, **TESTING), stored, "model.pth")
    assert cfg.model.head.eps == 0.25


def test_reconcile_allows_any_schedule_if_checkpoint_stores_none(build_config):
    cfg = build_config(SCHEDULER)
    stored = ModelMetadata(build_metadata(cfg).model_config)
    assert not reconcile_config(RunContext(cfg, **IN_STAGE2), stored, "model.pth")


@pytest.mark.parametrize(
    ("stored", "current"),
    [
        ({"a": None}, {}),
        ({"a": []}, {"a": {}}),
        ({"a": [1, 2]}, {"a": (1, 2)}),
        ({"a": 255 * 0.485}, {"a": 123.675}),
        ({"a": {"_scope_": "mmpretrain", "b": 1}}, {"a": {"b": 1}}),
        ({"type": Config}, {"type": "Config"}),
    ],
)
def test_diff_ignores_equivalent_values(stored, current):
    assert diff_configs(stored, current) == []


def test_diff_lists_type_first_with_prefix():
    stored = {"alpha": 0, "steps": [{"type": "A"}]}
    assert diff_configs(stored, {"steps": [{"type": "B"}]}, "model") == [
        Difference("model.steps.0.type", "A", "B"),
        Difference("model.alpha", 0, None),
    ]


KEYS = st.sampled_from(["type", "lr", "head"])
VALUES = st.recursive(
    st.none() | st.integers(0, 2) | st.sampled_from([0.5, "SGD"]),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(KEYS, children),
    max_leaves=6,
)
CONFIGS = st.dictionaries(KEYS, VALUES)


@given(first=CONFIGS, second=CONFIGS)
def test_diff_is_symmetric_and_finds_exactly_an_added_key(first, second):
    assert diff_configs(first, copy.deepcopy(first)) == []
    differences = diff_configs(first, second)
    swapped = [Difference(key, current, stored) for key, stored, current in differences]
    assert diff_configs(second, first) == swapped
    is_type = [difference.key.endswith("type") for difference in differences]
    assert is_type == sorted(is_type, reverse=True)
    assert diff_configs(first, {**first, "added": 7}) == [Difference("added", None, 7)]


@pytest.mark.parametrize(
    ("key", "suggestion"),
    [
        ("max_epochs", "did you mean train_cfg.max_epochs?"),
        ("seed", "did you mean randomness.seed?"),
        ("modle.head.gamma", "did you mean model.head.gamma?"),
        ("model.head.gama", "did you mean model.head.gamma?"),
        ("train_cfg.max_epoch", "did you mean train_cfg.max_epochs?"),
        ("train_dataloader.dataset.holdot", f"did you mean {HOLDOUT}?"),
        ("default_hooks.checkpoint.intervall", "did you mean default_hooks.checkpoint.interval?"),
        ("default_hooks.chekpoint.interval", "did you mean default_hooks.checkpoint.interval?"),
        ("auto_scale_lr.enabled", "did you mean auto_scale_lr.enable?"),
        ("optim_wrapper.paramwise_cfg.bias_lr_mul", "paramwise_cfg.bias_lr_mult?"),
        ("optim_wrapper.paramwise_cfg.custom_keys.neck.lr_mul", "neck.lr_mult?"),
        ("xyz", "check its name against the config"),
    ],
)
def test_unknown_key_is_refused_with_suggestion(build_config, key, suggestion):
    with pytest.raises(UserError, match=f"nothing reads the option {key}: ") as error:
        require_known_keys(build_config({key: 1}), [key])
    assert str(error.value).endswith(suggestion)


@pytest.mark.parametrize(
    "key",
    [
        "compile",
        "model.head.gamma",
        "default_hooks.checkpoint.save_best",
        "optim_wrapper.optimizer.nesterov",
        "optim_wrapper.paramwise_cfg.custom_keys.neck.lr_mult",
        TRAIN_SCALE,
    ],
)
def test_known_key_is_accepted(build_config, key):
    require_known_keys(build_config({key: 1}), [key])


def test_joined_model_key_must_name_branch():
    cfg = load_config("dakb_best_own")
    cfg.merge_from_dict({"model.backbone.frozen": True, "model.branches.siglip.nek": None})
    with pytest.raises(UserError, match=r"give model\.branches\.dinov2\.backbone\.frozen or"):
        require_known_keys(cfg, ["model.backbone.frozen"])
    with pytest.raises(UserError, match=r"did you mean model\.branches\.siglip\.neck"):
        require_known_keys(cfg, ["model.branches.siglip.nek"])
