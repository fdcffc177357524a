"""A classifier with an ROI refinement pass."""

from collections.abc import Sequence
from typing import Any

import torch
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor

from ...ops.roi_refinement import RoiRefinement, compute_roi_refinement
from ...utils.errors import UserError, require_choice
from ..contract import apply_neck
from ..utils.feature_maps import FeatureMaps
from .fine_grained import FineGrainedClassifier


@MODELS.register_module()
class RefinementClassifier(FineGrainedClassifier):
    """ROI refinement classifier, which sends a zoomed view through the same network again.

    It follows Yang and Song; see docs/pyramid.md. The loss is the mean over both passes, and a
    prediction averages their logits. ``extract_feat`` returns only the first pass.

    Args:
        refine: False disables the second pass.
        anchor_sides, rois_per_level, nms_iou, suppression: See ``ops.compute_roi_refinement``.
        erase_chance: The probability of erasing a training image's most salient area. None erases
            it in every image, at test time too.
        regions_from: ``'backbone'`` scores the ROIs on its last map; ``'neck'`` on the neck's
            levels, which are untrained at the start.
        **kwargs: As for ``FineGrainedClassifier``.
    """

    def __init__(
        self,
        refine: bool = True,
        anchor_sides: Sequence[float] = (64, 128, 256),
        rois_per_level: Sequence[int] = (5, 3, 1),
        nms_iou: float = 0.05,
        suppression: float | None = 3.0,
        erase_chance: float | None = 0.5,
        regions_from: str = "backbone",
        **kwargs: Any,
    ) -> None:
        require_choice("regions_from", regions_from, ("backbone", "neck"))
        if not 0 <= (erase_chance or 0) <= 1:
            raise UserError(f"erase_chance must be from 0 to 1, not {erase_chance!r}")
        if len(anchor_sides) != len(rois_per_level) or min(anchor_sides, default=0) <= 0:
            raise UserError("give a positive side in anchor_sides for each entry of rois_per_level")
        if min(rois_per_level) < 1:
            raise UserError(f"rois_per_level must be 1 or more, not {rois_per_level!r}")
        if not 0 <= nms_iou <= 1:
            raise UserError(f"nms_iou must be from 0 to 1, not {nms_iou!r}")
        if suppression is not None and not suppression >= 1:
            raise UserError(f"suppression must be None or at least 1, not {suppression!r}")
        super().__init__(**kwargs)
        self.refine = refine
        self.regions_from = regions_from
        self.erase_chance = erase_chance
        self.roi_kwargs: dict[str, Any] = {
            "anchor_sides": tuple(anchor_sides),
            "rois_per_level": tuple(rois_per_level),
            "nms_iou": nms_iou,
            "suppression": suppression,
        }

    @classmethod
    def settings(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments if arguments["refine"] else {}

    @property
    def runs_on_maps(self) -> bool:
        return not self.refine and super().runs_on_maps

    def compute_refinement(self, inputs: Tensor) -> RoiRefinement:
        """Run the first pass on ``(B, 3, H, W)`` images, and return the second pass's input."""
        maps = self.backbone(inputs)
        return self._compute_refinement_from_maps(inputs, maps, apply_neck(self, maps))

    def _compute_refinement_from_maps(
        self, inputs: Tensor, maps: FeatureMaps, feats: FeatureMaps
    ) -> RoiRefinement:
        levels = [maps[-1]]
        if self.regions_from == "neck":
            *finer_levels, top_level = feats if feats[-1].ndim == 4 else maps
            # A class token has no spatial positions to propose ROIs from.
            levels = [level for level in finer_levels if level.shape[2:] != (1, 1)]
            levels.append(top_level)
        if self.erase_chance is None:
            erase_probability = 1.0
        else:
            erase_probability = self.erase_chance if self.training else 0.0
        return compute_roi_refinement(
            inputs, levels, **self.roi_kwargs, erase_probability=erase_probability
        )

    def extract_passes(self, inputs: Tensor) -> list[FeatureMaps]:
        """Return the head's input for each pass over ``(B, 3, H, W)`` images."""
        if not self.refine:
            return [self.extract_feat(inputs)]
        # The first pass ignores frozen_dtype, whose rounding errors would change the ROIs.
        maps = self.backbone(inputs)
        feats = apply_neck(self, maps)
        refinement = self._compute_refinement_from_maps(inputs, maps, feats)
        return [feats, apply_neck(self, self._extract_refined_maps(maps, refinement))]

    def _extract_refined_maps(
        self, _first_pass_maps: FeatureMaps, refinement: RoiRefinement
    ) -> FeatureMaps:
        return self.backbone_maps(refinement.view)

    def _compute_mean_logits(self, inputs: Tensor) -> Tensor:
        logits = [self.head(feats) for feats in self.extract_passes(inputs)]
        return torch.stack(logits, dim=1).mean(1)

    def loss(self, inputs: Tensor, data_samples: list[DataSample]) -> dict:
        # Concatenate the passes, so that the head's batch norms use their joint statistics.
        passes = self.extract_passes(inputs)
        feats = tuple(map(torch.cat, zip(*passes, strict=True)))
        return self.head.loss(feats, [*data_samples] * len(passes))

    def predict(
        self, inputs: Tensor, data_samples: list[DataSample] | None = None
    ) -> list[DataSample]:
        return self.head._get_predictions(self._compute_mean_logits(inputs), data_samples)

    def forward(
        self, inputs: Tensor, data_samples: list[DataSample] | None = None, mode: str = "tensor"
    ) -> Any:
        if mode == "tensor":
            return self._compute_mean_logits(inputs)
        return super().forward(inputs, data_samples, mode)
