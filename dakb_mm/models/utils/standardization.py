"""Scales an L2-normalised descriptor for a classifier that is not ours."""

import torch
from torch import Tensor, nn

# This gain gives a centred descriptor about the norm of an average-pooled one.
DEFAULT_GAIN = 50.0
_MOMENTUM = 0.1


def compute_mean_shift(centre: Tensor, batch_mean: Tensor, steps: Tensor) -> Tensor:
    """Return the update of the running mean ``centre``, where ``steps`` counts this batch too."""
    momentum = (1 / steps).clamp_min(_MOMENTUM)
    # A loss scaler skips a step that overflowed, so the running mean must skip it too.
    return (momentum * (batch_mean - centre)).nan_to_num(0, 0, 0)


class Standardization(nn.Module):
    """Amplifies a descriptor's difference from the running mean: ``centre + gain (x - centre)``.

    The mean stays in the output, unamplified. A batch of one image would otherwise start at zero,
    which a cosine classifier cannot normalise.

    Args:
        size: The descriptor's length.

    Attributes:
        centre: The running mean, ``(size,)``.
        steps: The number of batches that it has seen.
    """

    centre: Tensor
    steps: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("steps", torch.tensor(0))

    @torch.no_grad()
    def fit(self, mean: Tensor) -> None:
        """Set ``centre`` to the ``(size,)`` mean of a sample of training descriptors."""
        self.centre.copy_(mean)
        self.steps.fill_(round(1 / _MOMENTUM))

    def forward(self, descriptors: Tensor) -> Tensor:
        """Map ``(B, size)`` descriptors to ``(B, size)``."""
        if self.training and torch.is_grad_enabled():
            self.steps += 1
            self.centre += compute_mean_shift(self.centre, descriptors.detach().mean(0), self.steps)
        return self.centre + DEFAULT_GAIN * (descriptors - self.centre)
