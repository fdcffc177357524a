"""ROI proposal, saliency erasing and zooming for the refinement pass (Yang and Song).

These functions have no learned parameters and use no labels.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import batched_nms, clip_boxes_to_image, nms, roi_align

from .precision import disable_autocast, promote_to_float32

# Anchor sides are specified for an image with this short side.
_ANCHOR_REFERENCE_SIDE = 448
# A mask that would erase a larger fraction of the zoomed view is not applied.
_MAX_ERASED_FRACTION = 0.75


class RoiRefinement(NamedTuple):
    """The input of the ROI refinement pass, with the boxes and the mask that produced it.

    Boxes are ``(x1, y1, x2, y2)`` in pixels of the network's input.

    Attributes:
        rois: ``(B, K, 4)``, ordered by level and then by descending score.
        is_roi: ``(B, K)``, False where a level had fewer ROIs than requested.
        box: ``(B, 4)``, the zoom box.
        erased: ``(B, 1, H, W)``, True where the image is suppressed.
        view: ``(B, 3, H, W)``, the zoomed and masked image.
    """

    rois: Tensor
    is_roi: Tensor
    box: Tensor
    erased: Tensor
    view: Tensor


@torch.no_grad()
def compute_roi_refinement(
    images: Tensor,
    maps: Sequence[Tensor],
    anchor_sides: Sequence[float] = (64, 128, 256),
    rois_per_level: Sequence[int] = (5, 3, 1),
    nms_iou: float = 0.05,
    suppression: float | None = 2.0,
    erase_probability: float = 1.0,
) -> RoiRefinement:
    """Propose ROIs, erase the most salient area, and zoom to the box that encloses the ROIs.

    Args:
        images: ``(B, 3, H, W)``, normalised, so that 0 is the mean colour.
        maps: Their feature maps, finest first. The last maps are paired with ``anchor_sides``.
            If there are too few, the finest is used for several sides.
        anchor_sides: One anchor side per level, in pixels at 448 px.
        rois_per_level: The maximum ROI count at each level.
        nms_iou: Of two anchors with a higher IoU, the one with the lower score is dropped.
        suppression: Erase where the strongest channel exceeds this multiple of its mean.
            None disables erasing.
        erase_probability: The probability that an image's salient area is erased.

    Returns:
        The zoomed view, with its ROIs, box and mask.
    """
    size = (images.shape[2], images.shape[3])
    level_count = len(anchor_sides)
    levels = [maps[max(index, 0)] for index in range(len(maps) - level_count, len(maps))]
    # Zero padding gives even a constant image non-constant features.
    has_content = (images.amax((2, 3)) > images.amin((2, 3))).any(1, keepdim=True)
    with disable_autocast(images):
        proposals = [
            propose_rois(features, size, side * min(size) / _ANCHOR_REFERENCE_SIDE, count, nms_iou)
            for features, side, count in zip(levels, anchor_sides, rois_per_level, strict=True)
        ]
        rois = torch.cat([boxes for boxes, _ in proposals], dim=1)
        is_roi = torch.cat([is_valid for _, is_valid in proposals], dim=1) & has_content
        box = _compute_enclosing_box(rois, is_roi, size)

        erased = torch.zeros_like(images[:, :1], dtype=torch.bool)
        if suppression is not None and erase_probability:
            erased = _find_salient_area(maps[-1], size, suppression) & has_content[..., None, None]
            if erase_probability < 1:
                draws = torch.rand(len(erased), 1, 1, 1, device=erased.device)
                erased = erased & (draws < erase_probability)
        erased_in_view = zoom_to_boxes(erased.float(), box) > 0.5
        applies_mask = erased_in_view.float().mean((1, 2, 3), keepdim=True) <= _MAX_ERASED_FRACTION
        view = zoom_to_boxes(images, box).masked_fill(erased_in_view & applies_mask, 0)
    return RoiRefinement(rois, is_roi, box, erased & applies_mask, view)


def propose_rois(
    features: Tensor, size: tuple[int, int], side: float, count: int, nms_iou: float
) -> tuple[Tensor, Tensor]:
    """Select the top-scoring square anchors among cells of above-average activation, after NMS.

    Args:
        features: ``(B, C, h, w)``.
        size: The image's height and width.
        side: The anchor side in pixels.
        count: The maximum ROI count per image.
        nms_iou: The IoU threshold of NMS.

    Returns:
        Boxes ``(B, K, 4)`` and a validity mask ``(B, K)``, with ``K = min(count, h w)``.
    """
    anchors = _build_anchors(features, size, side)
    scores = promote_to_float32(features).relu().mean(1).flatten(1)
    # Rounding can put the mean of a constant map below its values.
    threshold = torch.maximum(scores.mean(1, keepdim=True), scores.amin(1, keepdim=True))
    image_index, cell_index = (scores > threshold).nonzero(as_tuple=True)
    # Batched NMS separates images by offsets, which is exact only for positive integer corners.
    boxes = anchors[cell_index] + math.ceil(side)
    box_scores = scores[image_index, cell_index].float()
    if torch.compiler.is_compiling():  # batched_nms branches on the box count, which breaks export.
        offsets = image_index[:, None] * math.ceil(max(size) + 2 * side)
        keep = nms(boxes + offsets, box_scores, nms_iou)
    else:
        keep = batched_nms(boxes, box_scores, image_index, nms_iou)
    kept_index = (image_index[keep], cell_index[keep])
    kept_scores = torch.zeros_like(scores)
    kept_scores[kept_index] = scores[kept_index]
    top_scores, top_cells = kept_scores.topk(min(count, len(anchors)), dim=1)
    return clip_boxes_to_image(anchors[top_cells], size), top_scores > 0


def zoom_to_boxes(images: Tensor, boxes: Tensor) -> Tensor:
    """Crop each image to its box, and resize the crop bilinearly to the image's size.

    Args:
        images: ``(B, C, H, W)``.
        boxes: ``(B, 4)``, as ``(x1, y1, x2, y2)``.

    Returns:
        ``(B, C, H, W)``.
    """
    pixels = promote_to_float32(images)
    batch_indices = torch.arange(images.shape[0], device=images.device).unsqueeze(1)
    rois = torch.cat([batch_indices, boxes], dim=1).to(pixels.dtype)
    zoomed = roi_align(pixels, rois, images.shape[2:], sampling_ratio=1, aligned=True)
    return zoomed.to(images.dtype)


def _build_anchors(features: Tensor, size: tuple[int, int], side: float) -> Tensor:
    """Return one square box centred on each cell, ``(h w, 4)``."""
    center_y, center_x = (
        (torch.arange(cell_count, device=features.device) + 0.5) * (pixel_count / cell_count)
        for cell_count, pixel_count in zip(features.shape[2:], size, strict=True)
    )
    centers = torch.cartesian_prod(center_y, center_x).flip(1)
    return torch.cat([centers - side / 2, centers + side / 2], dim=1).round()


def _compute_enclosing_box(rois: Tensor, is_roi: Tensor, size: tuple[int, int]) -> Tensor:
    """Return the box around each image's ROIs, or the full image if it has none: ``(B, 4)``."""
    is_invalid = ~is_roi.unsqueeze(-1)
    top_left = rois[..., :2].masked_fill(is_invalid, torch.inf).amin(1)
    bottom_right = rois[..., 2:].masked_fill(is_invalid, -torch.inf).amax(1)
    image_box = rois.new_tensor([0, 0, size[1], size[0]])
    return torch.where(is_invalid.all(1), image_box, torch.cat([top_left, bottom_right], dim=1))


def _find_salient_area(features: Tensor, size: tuple[int, int], threshold: float) -> Tensor:
    """Mark where the strongest channel exceeds ``threshold`` times its mean: ``(B, 1, H, W)``."""
    rectified = promote_to_float32(features).relu()
    strongest_index = rectified.mean((2, 3), keepdim=True).argmax(1, keepdim=True)
    channel = rectified.gather(1, strongest_index.expand(-1, -1, *rectified.shape[2:]))
    saliency = F.interpolate(channel, size, mode="bilinear")
    return saliency > threshold * saliency.mean((2, 3), keepdim=True)
