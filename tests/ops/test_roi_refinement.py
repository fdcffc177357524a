import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dakb_mm.ops.roi_refinement import compute_roi_refinement, propose_rois, zoom_to_boxes


def make_pyramid(images):
    """Return the average-pooled pixels as feature maps."""
    return [F.avg_pool2d(images, stride) for stride in (8, 16, 32)]


def make_image_with_patch(left, top, size=(224, 320), side=32):
    images = torch.full((1, 3, *size), 0.01)
    images[..., top : top + side, left : left + side] = 5
    return images


@given(st.integers(0, 320 - 32), st.integers(0, 224 - 32))
def test_bright_patch_is_found_erased_and_enclosed(left, top):
    images = make_image_with_patch(left, top)
    refinement = compute_roi_refinement(images, make_pyramid(images))
    patch = images[0, 0] > 1

    covered = torch.zeros_like(patch)
    for x1, y1, x2, y2 in refinement.rois[refinement.is_roi].round().int().tolist():
        assert patch[y1:y2, x1:x2].any()
        covered[y1:y2, x1:x2] = True
    assert covered[patch].all()

    x1, y1, x2, y2 = refinement.box[0].tolist()
    assert x1 <= left < left + 32 <= x2
    assert y1 <= top < top + 32 <= y2
    assert (x2 - x1) * (y2 - y1) < 0.4 * 224 * 320

    assert refinement.erased[0, 0][patch].all()
    assert refinement.erased.float().mean() < 0.15
    assert refinement.view.max() < 1
    assert compute_roi_refinement(images, make_pyramid(images), suppression=None).view.max() > 4.99


def select_rois_greedily(scores, stride, side, count, nms_iou):
    def compute_iou(a, b):
        intersection = max(0, side - abs(a[0] - b[0])) * max(0, side - abs(a[1] - b[1]))
        return intersection / (2 * side**2 - intersection)

    cells = [
        (score, (x + 0.5) * stride, (y + 0.5) * stride)
        for y, row in enumerate(scores.tolist())
        for x, score in enumerate(row)
        if score > scores.mean()
    ]
    selected = []
    for _, *centre in sorted(cells, reverse=True):
        if all(compute_iou(centre, other) <= nms_iou for other in selected):
            selected.append(centre)
    height, width = (stride * cells for cells in scores.shape)
    half = side / 2
    return [
        [max(0, x - half), max(0, y - half), min(width, x + half), min(height, y + half)]
        for x, y in selected[:count]
    ]


@given(st.integers(0, 2**31), st.sampled_from([12, 20, 44]), st.sampled_from([0.05, 0.3]))
def test_rois_match_greedy_nms(seed, side, nms_iou):
    features = torch.randn(3, 4, 6, 9, generator=torch.Generator().manual_seed(seed))
    boxes, is_roi = propose_rois(features, (48, 72), side, 5, nms_iou)
    for image, scores in enumerate(features.clamp(min=0).mean(1)):
        assert boxes[image, is_roi[image]].tolist() == select_rois_greedily(
            scores, 8, side, 5, nms_iou
        )


def test_nms_does_not_suppress_across_images():
    features = torch.zeros(2, 1, 8, 8)
    features[0, 0, -1, -1] = 2
    features[1, 0, 0, 0] = 1
    assert propose_rois(features, (64, 64), 48, 1, 0.05)[1].all()


def test_zoom_is_a_bilinear_resize_of_the_box():
    images = torch.rand(2, 3, 20, 30)
    result = zoom_to_boxes(images, torch.tensor([[0.0, 0, 30, 20], [6, 4, 21, 14]]))
    torch.testing.assert_close(result[0], images[0])
    expected = F.interpolate(images[1:, :, 4:14, 6:21], (20, 30), mode="bilinear")
    # The border differs: roi_align samples the pixels just outside its box.
    torch.testing.assert_close(result[1:, :, 1:-1, 1:-1], expected[..., 1:-1, 1:-1])


@pytest.mark.parametrize(
    ("images", "features"),
    [
        (torch.full((1, 3, 40, 56), -2.1), torch.arange(35.0).view(1, 1, 5, 7) ** 4),
        (make_image_with_patch(0, 0, (40, 56)), torch.full((1, 2, 5, 7), 0.1)),
        (make_image_with_patch(0, 0, (40, 56)), -torch.arange(35.0).view(1, 1, 5, 7)),
    ],
    ids=["blank image", "flat map", "negative map"],
)
def test_view_is_the_full_image_without_rois(images, features):
    refinement = compute_roi_refinement(images, [features])
    assert not refinement.is_roi.any()
    assert refinement.box.tolist() == [[0, 0, 56, 40]]
    torch.testing.assert_close(refinement.view, images)


def test_mask_that_covers_the_view_is_not_applied():
    images = make_image_with_patch(96, 96, side=64)
    refinement = compute_roi_refinement(
        images, make_pyramid(images), anchor_sides=(16,), rois_per_level=(1,)
    )
    assert not refinement.erased.any()
    assert refinement.view.min() > 4.99
