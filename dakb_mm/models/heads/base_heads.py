"""Base classes of the heads."""

import math
from typing import Any

from mmpretrain.models import ClsHead, FocalLoss, MultiLabelClsHead
from mmpretrain.structures import DataSample
from torch import Tensor, nn

from ...utils.errors import UserError
from ..utils.channel_reduction import build_reduction
from ..utils.feature_maps import FeatureMaps, get_last_map
from ..utils.linear import StandardizedLinear

MULTI_LABEL_THRESHOLD = 0.5


def is_sigmoid_loss(loss: nn.Module) -> bool:
    """Return whether ``loss``, or a loss inside it, applies a sigmoid to each logit."""
    return any(
        isinstance(module, FocalLoss) or getattr(module, "use_sigmoid", False)
        for module in loss.modules()
    )


class DescriptorHead(ClsHead):
    """Head that applies a linear classifier, ``fc``, to the descriptor from ``pre_logits``.

    With a sigmoid loss it is multi-label, and trains and predicts as ``MultiLabelClsHead`` does.

    Args:
        num_classes: The number of classes.
        loss, topk, cal_acc, init_cfg: As for ``ClsHead``; the default loss is cross-entropy.
    """

    # MultiLabelClsHead reads this: the probability from which a label is in ``pred_label``.
    thr = MULTI_LABEL_THRESHOLD

    def __init__(
        self,
        num_classes: int,
        loss: dict | nn.Module | None = None,
        topk: int | tuple[int, ...] = (1,),
        cal_acc: bool = False,
        init_cfg: dict | None = None,
    ) -> None:
        loss = loss or {"type": "mmpretrain.CrossEntropyLoss"}
        super().__init__(loss=loss, topk=topk, cal_acc=cal_acc, init_cfg=init_cfg)
        if not isinstance(num_classes, int) or num_classes < 1:
            raise UserError(f"set model.head.num_classes to the class count, not {num_classes!r}")
        self.num_classes = num_classes
        self.is_multi_label = is_sigmoid_loss(self.loss_module)

    def add_classifier(self, descriptor_size: int) -> None:
        """Create ``fc`` for descriptors of length ``descriptor_size``."""
        self.fc = nn.Linear(descriptor_size, self.num_classes)
        nn.init.normal_(self.fc.weight, std=0.01)
        nn.init.zeros_(self.fc.bias)

    def init_weights(self) -> None:
        """Start an untrained multi-label classifier at a probability of ``1 / num_classes``.

        On centred descriptors only the bias can learn that most labels are absent, and from zero
        that takes longer than a usual schedule.
        """
        super().init_weights()
        bias = getattr(getattr(self, "fc", None), "bias", None)
        if self.is_multi_label and bias is not None and not bias.any():
            nn.init.constant_(bias, -math.log(max(self.num_classes - 1, 1)))

    def forward(self, feats: FeatureMaps) -> Tensor:
        """Return ``(B, num_classes)`` logits."""
        return self.fc(self.pre_logits(feats).to(self.fc.weight.dtype))

    def _get_loss(self, cls_score: Tensor, data_samples: list[DataSample], **kwargs: Any) -> dict:
        cls = MultiLabelClsHead if self.is_multi_label else ClsHead
        return cls._get_loss(self, cls_score, data_samples, **kwargs)

    def _get_predictions(
        self, cls_score: Tensor, data_samples: list[DataSample] | None
    ) -> list[DataSample]:
        cls = MultiLabelClsHead if self.is_multi_label else ClsHead
        return cls._get_predictions(self, cls_score, data_samples)


class PoolingHead(DescriptorHead):
    """Base class of heads that pool the last feature map, after an optional channel reduction.

    A subclass calls ``add_classifier`` with its descriptor length, and implements ``pre_logits``
    on the result of ``map_to_pool``.

    Args:
        num_classes: The number of classes.
        in_channels: Channels of the last feature map.
        reduced_channels: Channels after a learned 1x1 reduction, or None for no reduction.
            ``'auto'`` reduces maps of over 512 channels to 256.
        loss, topk, cal_acc, init_cfg: As for ``ClsHead``; the default loss is cross-entropy.
        standardize: Centre and scale the descriptor inside the classifier, so that it trains at
            usual learning rates. This suits an L2-normalised descriptor. False gives a plain
            linear classifier, as in the papers, which needs a learning rate near 1.
        fit_reduction: False keeps the reduction at a fixed random projection, so that a frozen
            network's descriptor does not depend on the training data.

    Attributes:
        pooled_channels: Channels of the map that ``map_to_pool`` returns.
    """

    # Pooling consists of many small kernels, whose launches cost more than their arithmetic.
    gains_from_compiling = True

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        reduced_channels: int | str | None = "auto",
        loss: dict | nn.Module | None = None,
        topk: int | tuple[int, ...] = (1,),
        cal_acc: bool = False,
        init_cfg: dict | None = None,
        standardize: bool = True,
        fit_reduction: bool = True,
    ) -> None:
        super().__init__(num_classes, loss, topk, cal_acc, init_cfg)
        self.in_channels = in_channels
        self.standardize = standardize
        self.reduction = build_reduction(in_channels, reduced_channels, fit_reduction)
        self.pooled_channels = len(self.reduction.weight) if self.reduction else in_channels

    @classmethod
    def settings(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        # The weight shapes already determine the reduced channel count.
        return {name: value for name, value in arguments.items() if name != "reduced_channels"}

    def add_classifier(self, descriptor_size: int) -> None:
        """Create ``fc`` for descriptors of length ``descriptor_size``."""
        if self.standardize:
            self.fc = StandardizedLinear(descriptor_size, self.num_classes)
        else:
            super().add_classifier(descriptor_size)

    def map_to_pool(self, feats: FeatureMaps) -> Tensor:
        """Return the last feature map after any reduction, ``(B, pooled_channels, h, w)``."""
        features = get_last_map(feats, self.in_channels, "head")
        return features if self.reduction is None else self.reduction(features)

    def describe(self) -> str:
        action = f"reduces them to {self.pooled_channels}" if self.reduction else "keeps them all"
        return f"the head {action}, for a descriptor of {self.fc.in_features:,} values"
