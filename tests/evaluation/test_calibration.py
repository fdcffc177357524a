"""Temperature scaling and the expected calibration error."""

import pytest
import torch

from dakb_mm.evaluation.functional.calibration import compute_calibration_error, fit_temperature


@pytest.mark.parametrize("temperature", [0.2, 1, 4])
def test_known_temperature_is_recovered(temperature):
    logits = 2 * torch.randn(20_000, 5)
    labels = torch.multinomial(logits.softmax(1), 1).squeeze(1)
    fitted = fit_temperature(temperature * logits, labels)
    assert fitted == pytest.approx(temperature, rel=0.03)
    assert compute_calibration_error(temperature * logits, labels, fitted) < 1.5


def test_label_smoothing_bounds_confidence_on_small_error_free_set():
    logits = torch.eye(4).repeat(2, 1)
    labels = torch.arange(4).repeat(2)
    assert (logits / fit_temperature(logits, labels)).softmax(1).max() == pytest.approx(0.9, 1e-4)


def test_calibration_error_matches_worked_example():
    probabilities = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.45, 0.55], [0.45, 0.55]])
    labels = torch.tensor([0, 1, 1, 1])
    expected = 100 * (abs(0.9 - 0.5) + abs(0.55 - 1)) / 2
    assert compute_calibration_error(probabilities.log(), labels) == pytest.approx(expected)
