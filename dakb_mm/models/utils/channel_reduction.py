"""Reduces a feature map's channel count before bilinear pooling squares it."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.dist import all_reduce
from torch import Tensor, nn

from ...ops.precision import disable_autocast
from ...utils.errors import UserError

# reduced_channels='auto' keeps the paper's 512 channels, and reduces any more to 256.
_MAX_UNREDUCED_CHANNELS = 512
_AUTO_REDUCED_CHANNELS = 256


def compute_principal_projection(second_moment: Tensor, channels: int) -> Tensor:
    """Compute a randomly rotated orthonormal basis of the features' principal subspace.

    Plain PCA puts most of the energy in the first few channels, and per-channel normalisation then
    amplifies the weakest to the same norm. A fixed random rotation within the subspace gives all
    channels about equal energy, and loses no information.

    Args:
        second_moment: ``(d, d)``, the sum or mean of ``x x^T`` over training features.
        channels: The dimension of the subspace.

    Returns:
        ``(channels, d)``, in float64 on the CPU.
    """
    _, eigenvectors = torch.linalg.eigh(second_moment.cpu().double())
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(channels, channels, dtype=torch.float64, generator=generator)
    return torch.linalg.qr(noise).Q @ eigenvectors[:, -channels:].mT


def _create_random_projection(in_channels: int, channels: int) -> Tensor:
    """Return ``(channels, in_channels)`` orthonormal rows, identical on every machine and run."""
    # NumPy guarantees that this generator's stream never changes.
    noise = np.random.RandomState(0).standard_normal((in_channels, channels))
    basis, triangular = np.linalg.qr(noise)
    return torch.from_numpy((basis * np.sign(triangular.diagonal())).T.copy()).float()


class ChannelReduction(nn.Module):
    """1x1 convolution that projects onto the features' principal subspace, or a random one.

    Args:
        in_channels: Channels of the input map.
        out_channels: Channels of the output map.
        fit: Fit the projection to the first training batch, unless it was fitted or loaded
            before. False keeps the seeded random projection.
    """

    is_fitted: Tensor

    def __init__(self, in_channels: int, out_channels: int, fit: bool = True) -> None:
        super().__init__()
        projection = _create_random_projection(in_channels, out_channels)
        self.weight = nn.Parameter(projection[..., None, None])
        # Saved in the state dict, so that a loaded reduction is never fitted again.
        self.register_buffer("is_fitted", torch.tensor(not fit))
        # Reading the buffer in every step would synchronise with the GPU.
        self._may_need_fit = True

    @torch.no_grad()
    def fit(self, second_moment: Tensor) -> float:
        """Set the weight to the principal projection.

        Args:
            second_moment: ``(in_channels, in_channels)``, the sum or mean of ``x x^T``.

        Returns:
            The fraction of the features' energy that the projection keeps.
        """
        moment = second_moment.cpu().double()
        projection = compute_principal_projection(moment, len(self.weight))
        self.weight.copy_(projection[..., None, None])
        self.is_fitted.fill_(True)
        self._may_need_fit = False
        return float((projection @ moment @ projection.mT).trace() / moment.trace())

    def forward(self, features: Tensor) -> Tensor:
        """Map ``(B, in_channels, h, w)`` to ``(B, out_channels, h, w)``."""
        if self._may_need_fit and self.training and torch.is_grad_enabled():
            self._fit_to_batch(features.detach())
        return F.conv2d(features, self.weight)

    @torch.compiler.disable
    def _fit_to_batch(self, features: Tensor) -> None:
        self._may_need_fit = False
        if self.is_fitted:
            return
        with disable_autocast(features):
            columns = features.transpose(0, 1).flatten(1).float()
            moment = columns @ columns.mT
            all_reduce(moment)
            if 0 < moment.trace() < torch.inf:
                self.fit(moment)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        if f"{prefix}weight" in state_dict:
            self._may_need_fit = False
        super()._load_from_state_dict(state_dict, prefix, *args)


def build_reduction(
    in_channels: int, reduced_channels: int | str | None, fit: bool
) -> ChannelReduction | None:
    """Build the reduction that a module's ``reduced_channels`` argument requests, if any."""
    if reduced_channels == "auto":
        reduced_channels = _AUTO_REDUCED_CHANNELS if in_channels > _MAX_UNREDUCED_CHANNELS else None
    if reduced_channels is None:
        return None
    if not (isinstance(reduced_channels, int) and 1 <= reduced_channels <= in_channels):
        raise UserError(
            f"reduced_channels must be 'auto', None or from 1 to {in_channels}, "
            f"not {reduced_channels!r}"
        )
    return ChannelReduction(in_channels, reduced_channels, fit)
