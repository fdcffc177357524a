"""The box metrics of tools/analyze_regions.py."""

import runpy

import pytest
import torch
from helpers import REPOSITORY


def test_box_coverage_and_iou_match_worked_example():
    tool = runpy.run_path(REPOSITORY / "tools/analyze_regions.py")
    box = torch.tensor([[0.0, 0, 20, 10]])
    assert tool["compute_centre_boxes"](box, (20, 40)).tolist() == [[10, 5, 30, 15]]
    coverage, iou = tool["compute_coverage_and_iou"](box, torch.tensor([[15.0, 0, 25, 10]]))
    assert (coverage.item(), iou.item()) == pytest.approx((0.5, 0.2))
