"""Parsing of the class prior."""

import pytest

from dakb_mm.checkpoints import ModelMetadata
from dakb_mm.evaluation.class_prior import resolve_class_prior
from dakb_mm.utils.errors import UserError

METADATA = ModelMetadata(classes=("a=b", "rust"), class_sizes=[9, 3])


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        ("equal", [1, 1]),
        ("training", [9, 3]),
        ({"a=b": 2, "rust": 1}, [2, 1]),
        (["a=b=0.9", "rust=0.1"], [0.9, 0.1]),
    ],
)
def test_valid_prior_gives_frequencies(prior, expected):
    assert resolve_class_prior(prior, METADATA).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ("even", "'equal', 'training', or NAME=FRACTION"),
        (["a=b=1", "rusts=1"], "did you mean 'rust'"),
        ({"a=b": 1, "rust": 0}, "frequency above 0 for 'rust'"),
    ],
)
def test_invalid_prior_raises_user_error(prior, message):
    with pytest.raises(UserError, match=message):
        resolve_class_prior(prior, METADATA)
