"""The heads that DAKB is compared with."""

import math

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from ...ops.baseline_pooling import (
    BILINEAR_METHODS,
    bilinear_pool,
    random_maclaurin_pool,
    taylor_pool,
    tensor_sketch_pool,
)
from ...ops.pooling import build_triangle_index
from ...utils.errors import require_at_least, require_choice
from ..utils.feature_maps import FeatureMaps
from .base_heads import PoolingHead


@MODELS.register_module()
class BilinearHead(PoolingHead):
    """Bilinear pooling head: B-CNN, improved B-CNN or iSQRT-COV.

    Args:
        method: ``'bcnn'`` (Lin et al. 2015), ``'improved'`` (Lin and Maji 2017) or ``'isqrt'``
            (Li et al. 2018). See ``ops.bilinear_pool``.
        Other arguments: As for ``PoolingHead``.
    """

    triangle: Tensor

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        method: str = "bcnn",
        reduced_channels: int | str | None = "auto",
        loss: dict | nn.Module | None = None,
        topk: int | tuple[int, ...] = (1,),
        cal_acc: bool = False,
        init_cfg: dict | None = None,
        standardize: bool = True,
    ) -> None:
        super().__init__(
            num_classes, in_channels, reduced_channels, loss, topk, cal_acc, init_cfg, standardize
        )
        require_choice("method", method, BILINEAR_METHODS)
        self.method = method
        # For the matrix square root of method='improved'.
        self.solver = "auto"
        self.register_buffer(
            "triangle", build_triangle_index(self.pooled_channels), persistent=False
        )
        self.add_classifier(len(self.triangle))

    def prepare_export(self) -> None:
        self.solver = "iterative"

    def pre_logits(self, feats: FeatureMaps) -> Tensor:
        """Return ``(B, d (d + 1) / 2)``, with ``d = pooled_channels``."""
        return bilinear_pool(self.map_to_pool(feats), self.method, self.triangle, self.solver)


@MODELS.register_module()
class CompactBilinearHead(PoolingHead):
    """Compact bilinear pooling head (Gao et al. 2016).

    Its random signs and bins are saved in the state dict.

    Args:
        sketch: ``'tensor_sketch'`` or ``'random_maclaurin'``.
        sketch_size: The descriptor's length.
        Other arguments: As for ``PoolingHead``.
    """

    bins: Tensor
    signs: Tensor

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        sketch: str = "tensor_sketch",
        sketch_size: int = 8192,
        reduced_channels: int | str | None = "auto",
        loss: dict | nn.Module | None = None,
        topk: int | tuple[int, ...] = (1,),
        cal_acc: bool = False,
        init_cfg: dict | None = None,
        standardize: bool = True,
    ) -> None:
        super().__init__(
            num_classes, in_channels, reduced_channels, loss, topk, cal_acc, init_cfg, standardize
        )
        require_choice("sketch", sketch, ("tensor_sketch", "random_maclaurin"))
        require_at_least("sketch_size", sketch_size, 1)
        self.sketch = sketch
        self.sketch_size = sketch_size
        if sketch == "tensor_sketch":
            self.register_buffer("bins", torch.randint(sketch_size, (2, self.pooled_channels)))
            self.register_buffer("signs", _sample_signs(2, self.pooled_channels))
        else:
            self.register_buffer("signs", _sample_signs(2, sketch_size, self.pooled_channels))
        self.add_classifier(sketch_size)

    def pre_logits(self, feats: FeatureMaps) -> Tensor:
        """Return ``(B, sketch_size)``."""
        features = self.map_to_pool(feats)
        if self.sketch == "tensor_sketch":
            return tensor_sketch_pool(features, self.bins, self.signs, self.sketch_size)
        return random_maclaurin_pool(features, self.signs)


@MODELS.register_module()
class KernelPoolingHead(PoolingHead):
    """Kernel pooling head (Cui et al. 2017).

    The weights of its orders start at the Taylor series of ``exp(x . y)``.

    Args:
        order: The highest order.
        sketch_size: The length of each order's sketch, from the second on.
        Other arguments: As for ``PoolingHead``.
    """

    bins: Tensor
    signs: Tensor

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        order: int = 4,
        sketch_size: int = 4096,
        reduced_channels: int | str | None = "auto",
        loss: dict | nn.Module | None = None,
        topk: int | tuple[int, ...] = (1,),
        cal_acc: bool = False,
        init_cfg: dict | None = None,
        standardize: bool = True,
    ) -> None:
        super().__init__(
            num_classes, in_channels, reduced_channels, loss, topk, cal_acc, init_cfg, standardize
        )
        require_at_least("order", order, 2)
        require_at_least("sketch_size", sketch_size, 2)
        self.sketch_size = sketch_size
        self.register_buffer("bins", torch.randint(sketch_size, (order, self.pooled_channels)))
        self.register_buffer("signs", _sample_signs(order, self.pooled_channels))
        series = [math.factorial(power) ** -0.5 for power in range(order + 1)]
        self.order_weights = nn.Parameter(torch.tensor(series))
        self.add_classifier(1 + self.pooled_channels + (order - 1) * sketch_size)

    def pre_logits(self, feats: FeatureMaps) -> Tensor:
        """Return ``(B, 1 + pooled_channels + (order - 1) sketch_size)``, lowest order first."""
        features = self.map_to_pool(feats)
        return taylor_pool(features, self.bins, self.signs, self.order_weights, self.sketch_size)


def _sample_signs(*shape: int) -> Tensor:
    return 2 * torch.randint(2, shape, dtype=torch.int8) - 1
