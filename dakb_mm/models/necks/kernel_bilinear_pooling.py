"""Kernelized bilinear pooling neck."""

from mmengine.model import BaseModule
from mmpretrain.registry import MODELS
from torch import nn

from ..utils.channel_reduction import build_reduction
from ..utils.feature_maps import FeatureMaps, get_last_map
from ..utils.kernel_bilinear import KernelBilinearMixin
from ..utils.standardization import Standardization


@MODELS.register_module()
class KernelBilinearPooling(KernelBilinearMixin, BaseModule):
    """Kernelized bilinear pooling neck, which gives DAKB's descriptor to any head.

    It takes the place of ``GlobalAveragePooling``. With ``d`` channels after any reduction, the
    descriptor has ``d (d + 1) / 2`` values, and ``in_channels`` more with ``first_order``.

    Args:
        in_channels: Channels of the last feature map.
        kernel, theta, gamma, alpha, normalize, solver, eps, reduced_channels, degree, first_order,
            fit_reduction: As for ``KernelBilinearHead``.
        standardize: Amplify the descriptor's difference from its running mean, so that the head
            trains at usual learning rates. False gives the paper's L2-normalised descriptor, on
            which a linear head needs a learning rate near 1.
        init_cfg: As for any ``BaseModule``.
    """

    gains_from_compiling = True

    def __init__(
        self,
        in_channels: int,
        kernel: str = "sigmoid",
        theta: float = 1.0,
        gamma: float = -0.01,
        alpha: float = 0.5,
        normalize: str = "channel",
        solver: str = "auto",
        eps: float = 1e-3,
        reduced_channels: int | str | None = "auto",
        degree: int = 2,
        first_order: float = 0.0,
        standardize: bool = True,
        fit_reduction: bool = True,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.in_channels = in_channels
        self.reduction = build_reduction(in_channels, reduced_channels, fit_reduction)
        self.pooled_channels = len(self.reduction.weight) if self.reduction else in_channels
        self._configure_pooling(
            kernel, theta, gamma, alpha, normalize, solver, eps, degree, first_order
        )
        self.standardization = (
            Standardization(self.descriptor_size) if standardize else nn.Identity()
        )

    def forward(self, feats: FeatureMaps) -> FeatureMaps:
        """Pool the last map, ``(B, in_channels, h, w)``, into one ``(B, descriptor_size)``."""
        features = get_last_map(feats, self.in_channels, "neck")
        if self.reduction is not None:
            features = self.reduction(features)
        return (self.standardization(self._compute_descriptor(features, feats)),)
