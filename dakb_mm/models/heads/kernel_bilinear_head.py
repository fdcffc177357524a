"""Kernelized bilinear pooling head."""

from mmpretrain.registry import MODELS
from torch import Tensor, nn

from ..utils.feature_maps import FeatureMaps
from ..utils.kernel_bilinear import KernelBilinearMixin
from .base_heads import PoolingHead


@MODELS.register_module()
class KernelBilinearHead(KernelBilinearMixin, PoolingHead):
    """Kernelized bilinear pooling head: a kernel matrix, its power and a linear classifier.

    This is the head of DAKB (Zhu et al. 2022). See docs/dakb.md.

    Args:
        num_classes: The number of classes.
        in_channels: Channels of the last feature map.
        kernel: ``'sigmoid'``, ``'linear'``, ``'polynomial'`` or ``'rbf'``; see
            ``ops.compute_kernel_matrix``.
        theta: The kernel's scale.
        gamma: The sigmoid and polynomial kernels' offset.
        alpha: The matrix power, in (0, 1].
        normalize: ``'channel'`` gives each channel unit norm; ``'global'`` uses one scale for
            each image, which keeps the effect of a channel gate.
        solver: See ``ops.matrix_power``.
        eps: See ``ops.matrix_power``.
        degree: The polynomial kernel's degree.
        first_order: The fraction, from 0 to 1, of the descriptor's squared norm that is given to
            the mean of the first input map: the class token, if the backbone returns one.
        reduced_channels, standardize, fit_reduction: As for ``PoolingHead``.
        loss, topk, cal_acc, init_cfg: As for ``ClsHead``; the default loss is cross-entropy.
    """

    def __init__(
        self,
        num_classes: int,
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
        loss: dict | nn.Module | None = None,
        topk: int | tuple[int, ...] = (1,),
        cal_acc: bool = False,
        init_cfg: dict | None = None,
        first_order: float = 0.0,
        standardize: bool = True,
        fit_reduction: bool = True,
    ) -> None:
        super().__init__(
            num_classes,
            in_channels,
            reduced_channels,
            loss,
            topk,
            cal_acc,
            init_cfg,
            standardize,
            fit_reduction,
        )
        self._configure_pooling(
            kernel, theta, gamma, alpha, normalize, solver, eps, degree, first_order
        )
        self.add_classifier(self.descriptor_size)

    def pre_logits(self, feats: FeatureMaps) -> Tensor:
        """Pool the last map, ``(B, in_channels, h, w)``, into an L2-normalised descriptor.

        With ``d = pooled_channels`` that is ``(B, d (d + 1) / 2)``: the upper triangle with its
        diagonal, row by row. With ``first_order``, ``in_channels`` more values follow.
        """
        return self._compute_descriptor(self.map_to_pool(feats), feats)
