"""The mapping between stored keys and the fields of a record."""

import dataclasses
import io
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dakb_mm.checkpoints import (
    EvaluationResult,
    ModelMetadata,
    ModelRecord,
    TrainingImages,
    TrainingState,
    schema,
)
from dakb_mm.evaluation.functional.calibration import Calibration
from dakb_mm.evaluation.functional.score import TOP_1, Score
from dakb_mm.fit import CrossValidationResult, OODDetector
from dakb_mm.images import ImageIdentity, ImageRecord

ROOT = "/data"
NAMES = st.text("abc海 ", min_size=1, max_size=4)
COUNTS = st.integers(0, 100)
NUMBERS = st.floats(0, 100)


def build_field_strategy(table):
    """Generate a mapping with every field of ``table``. The schema does not inspect the values."""
    return st.none() | st.fixed_dictionaries(dict.fromkeys(table.values(), NUMBERS))


IMAGE_LISTS = st.lists(
    st.builds(
        ImageRecord,
        source=st.sampled_from(["", f"{ROOT}/gull/0.png", "/elsewhere/1.png"]),
        label=st.none() | NAMES,
        group=NAMES,
        recorded=st.builds(ImageIdentity, NAMES, NAMES, NAMES, NAMES),
    ),
    max_size=3,
)
METADATA = st.builds(
    ModelMetadata,
    model_config=st.fixed_dictionaries({"type": NAMES, "out_indices": st.tuples(COUNTS)}),
    training_config=st.fixed_dictionaries({"param_scheduler": st.lists(NAMES, max_size=2)}),
    classes=st.lists(NAMES, max_size=3).map(tuple),
    class_values=st.lists(COUNTS, max_size=3),
    class_sizes=st.lists(COUNTS, max_size=3),
    images=st.builds(
        TrainingImages, IMAGE_LISTS, IMAGE_LISTS, IMAGE_LISTS, st.just(ROOT), st.booleans()
    ),
)
STATES = st.builds(
    TrainingState,
    completed_steps=COUNTS,
    planned_steps=COUNTS,
    step_unit=st.sampled_from(["epoch", "iteration"]),
    is_finished=st.booleans(),
    stage=st.integers(1, 2),
    top1_by_epoch=st.dictionaries(COUNTS, NUMBERS, max_size=3),
    training_seconds=NUMBERS,
)
CALIBRATIONS = st.builds(
    Calibration,
    temperature=NUMBERS,
    sample_count=COUNTS,
    error_after=NUMBERS,
    error_before=st.none() | NUMBERS,
    reason=st.none() | NAMES,
    is_out_of_fold=st.booleans(),
)
SCORES = st.builds(
    Score,
    split=NAMES,
    image_count=COUNTS,
    metrics=st.dictionaries(NAMES, NUMBERS, max_size=2),
    training_overlap=st.none() | COUNTS,
    effective_sample_size=st.none() | NUMBERS,
    has_correlated_leakage=st.booleans(),
    intervals=st.dictionaries(NAMES, st.lists(NUMBERS, min_size=2, max_size=2), max_size=2),
    primary_metric=NAMES,
)
EVALUATIONS = st.builds(
    EvaluationResult,
    calibration=st.none() | CALIBRATIONS,
    cross_validation=build_field_strategy(schema.CROSS_VALIDATION_FIELDS),
    ood_detector=build_field_strategy(schema.OOD_DETECTOR_FIELDS),
    scores=st.lists(SCORES, max_size=2),
)
RECORDS = st.builds(ModelRecord, METADATA, STATES, EVALUATIONS)


@pytest.mark.parametrize(
    ("table", "cls"),
    [
        (schema.TRAINING_STATE_FIELDS, TrainingState),
        (schema.CALIBRATION_FIELDS, Calibration),
        (schema.SCORE_FIELDS, Score),
        (schema.CROSS_VALIDATION_FIELDS, CrossValidationResult),
        (schema.OOD_DETECTOR_FIELDS, OODDetector),
    ],
)
def test_table_lists_each_dataclass_field_once(table, cls):
    assert sorted(table.values()) == sorted(field.name for field in dataclasses.fields(cls))


# These tests compare with asdict, because image records compare by object identity.
@given(RECORDS)
def test_record_survives_checkpoint_round_trip(record):
    file = io.BytesIO()
    torch.save(schema.encode_record(record), file)
    file.seek(0)
    actual = schema.decode_record(torch.load(file, weights_only=True))
    assert dataclasses.asdict(actual) == dataclasses.asdict(record)


@given(RECORDS)
def test_record_survives_model_directory_round_trip(record):
    config, images, tensors = schema.encode_directory_record(record)
    config, images = json.loads(json.dumps([config, images]))
    actual = schema.decode_directory_record(config, images, tensors)
    assert dataclasses.asdict(actual) == dataclasses.asdict(record)


def test_fields_that_are_none_are_not_stored():
    evaluation = EvaluationResult(cross_validation={"penalty": 0.0, "log_prior": None})
    _, _, tensors = schema.encode_directory_record(ModelRecord(evaluation=evaluation))
    assert tensors == {"penalty": 0.0}


def test_removed_keys_are_ignored_on_reading():
    score = Score("test", 9, {TOP_1: 50.0})
    expected = EvaluationResult(ood_detector={"threshold": 2.0}, scores=[score])
    record = ModelRecord(evaluation=expected)

    stored = schema.encode_record(record)
    stored["gallery"]["copy_gap"] = 0.5
    stored["scores"][0]["altered_copies"] = 3
    assert schema.decode_record(stored).evaluation == expected

    config, images, tensors = schema.encode_directory_record(record)
    tensors["gallery.copy_gap"] = 0.5
    config["scores"][0]["altered_copies"] = 3
    assert schema.decode_directory_record(config, images, tensors).evaluation == expected
