import numpy as np
import pytest

from dakb_mm.datasets.transforms import Preprocessing


@pytest.mark.parametrize(
    "pipeline",
    [
        [{"type": "ResizeEdge", "scale": 64}, {"type": "CenterCrop", "crop_size": 48}],
        [{"type": "CropBottom", "pixels": 40}, {"type": "Resize", "scale": (50, 30)}],
        [{"type": "EfficientNetCenterCrop", "crop_size": 64}],
    ],
)
def test_crop_coordinates_map_back_to_the_image(pipeline):
    # Each pixel's value is its own coordinates.
    rows, columns = np.indices((160, 240), dtype=np.uint8)
    crop = Preprocessing(pipeline).crop(np.stack([columns, rows, rows], axis=-1))
    for column, row in ((3, 5), (40, 25)):
        center = crop.map_boxes_to_image(np.array([column, row, column, row]) + 0.5)[:2] - 0.5
        np.testing.assert_allclose(crop.pixels[:2, row, column], center, atol=1.6)
