import numpy as np
import pytest

from dakb_mm.datasets.transforms import CropBottom, ShiftedCenterCrop


def test_crop_bottom_removes_last_rows():
    image = np.arange(30).reshape(30, 1, 1)
    assert CropBottom(20)({"img": image})["img"].ravel().tolist() == list(range(10))


@pytest.mark.parametrize(("height", "expected_tops"), [(30, {7, 13}), (12, {0, 2})])
def test_shifted_center_crop_shifts_without_padding(height, expected_tops):
    np.random.seed(0)
    coordinates = np.stack(np.indices((height, 40)), axis=-1)
    crops = [ShiftedCenterCrop(10)({"img": coordinates})["img"] for _ in range(40)]
    assert {crop.shape for crop in crops} == {(10, 10, 2)}
    assert {tuple(crop[0, 0]) for crop in crops} == {
        (y, x) for y in expected_tops for x in (10, 20)
    }
