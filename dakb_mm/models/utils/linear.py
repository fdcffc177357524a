"""The linear classifiers of the pooling heads."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops.zero_shot import compute_zero_shot_probabilities
from .standardization import DEFAULT_GAIN, compute_mean_shift

# A learning rate of at least this value is intended for a plain, unstandardised linear layer.
PLAIN_LINEAR_MIN_LR = 0.5
# The value of ``steps`` that marks ``centre`` as fixed.
_FIXED_CENTRE = -1


class StandardizedLinear(nn.Linear):
    """Linear layer that centres and scales L2-normalised inputs, to train at usual learning rates.

    It computes ``weight (gain (x - centre)) + bias``, where ``centre`` is a running mean of the
    inputs. The weights start at zero, since ``gain`` would amplify random ones. A plain
    ``nn.Linear`` state dict is converted as it is loaded, so that the logits stay the same. With a
    ``gain`` of 1 the layer is a plain one, and ``centre`` stays at 0.

    Args:
        in_features: The descriptor length.
        out_features: The number of classes.
    """

    gain: Tensor
    centre: Tensor
    steps: Tensor
    # A plain layer stores no input mean, so ``bias`` absorbs the first batch's.
    _is_uncentered = False

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        self.register_buffer("gain", torch.tensor(DEFAULT_GAIN))
        self.register_buffer("centre", torch.zeros(in_features))
        self.register_buffer("steps", torch.tensor(0))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def init_weights(self) -> None:
        """Undo an upstream ``init_cfg`` for all linear layers, unless this layer is trained."""
        if self.steps == 0 and self.gain != 1 and not self._is_uncentered:
            self.reset_parameters()

    @torch.no_grad()
    def assign(self, weight: Tensor, bias: Tensor, mean: Tensor) -> None:
        """Set the parameters and buffers so that the layer computes ``weight x + bias``.

        ``centre`` then stays at ``mean``, since a noisy running mean would shift the logits.

        Args:
            weight: ``(out_features, in_features)``, on the CPU.
            bias: ``(out_features,)``, on the CPU.
            mean: The mean of the inputs, ``(in_features,)``, on the CPU.
        """
        self._is_uncentered = False
        self.centre.copy_(mean * (self.gain.cpu() != 1))
        self.steps.fill_(_FIXED_CENTRE)
        self.weight.copy_(weight / self.gain.cpu())
        self.bias.copy_(bias + weight @ self.centre.cpu())

    def forward(self, descriptors: Tensor) -> Tensor:
        """Map ``(..., in_features)`` descriptors to ``(..., out_features)`` logits."""
        if self.training and torch.is_grad_enabled():
            self._update_running_mean(descriptors.detach().reshape(-1, self.in_features).mean(0))
        # The buffers can change before this call's backward pass, so autograd must not save them.
        return F.linear((descriptors - self.centre) * self.gain.clone(), self.weight, self.bias)

    def _update_running_mean(self, batch_mean: Tensor) -> None:
        is_running = self.steps != _FIXED_CENTRE
        self.steps += is_running
        is_updated = is_running & (self.gain != 1)
        shift = compute_mean_shift(self.centre, batch_mean, self.steps) * is_updated
        self.centre += shift
        if self._is_uncentered:
            self._is_uncentered = False
            self.bias.data += self.gain * (self.weight.data * shift).sum(1)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        weight = state_dict.get(f"{prefix}weight")
        if weight is not None and weight.shape != self.weight.shape:
            # A classifier for another task is not loaded, so ignore its bias and buffers too.
            for name, tensor in (("bias", self.bias), *self.named_buffers()):
                state_dict[prefix + name] = tensor
        elif weight is not None:
            self._is_uncentered = f"{prefix}gain" not in state_dict
            if self._is_uncentered:
                for name, buffer in self.named_buffers():
                    state_dict.setdefault(prefix + name, torch.zeros_like(buffer))
                state_dict[f"{prefix}gain"] = self.gain
                state_dict[f"{prefix}weight"] = weight / float(self.gain)
        super()._load_from_state_dict(state_dict, prefix, *args)


def fold_standardization(state_dict: dict[str, Tensor], prefix: str) -> None:
    """Replace a ``StandardizedLinear``'s entries by those of the equal plain layer, in place."""
    weight = state_dict[f"{prefix}weight"] * state_dict.pop(f"{prefix}gain")
    bias = state_dict[f"{prefix}bias"] - weight @ state_dict.pop(f"{prefix}centre")
    del state_dict[f"{prefix}steps"]
    state_dict.update({f"{prefix}weight": weight, f"{prefix}bias": bias})


class NamedLinear(StandardizedLinear):
    """Linear classifier that adds each class's weighted zero-shot probability to its logit.

    The ridge fit sets ``name_vectors`` and ``name_gain``. Until then the prior has no effect.

    Args:
        descriptor_size: The length of the input before the image embedding.
        embedding_size: The length of the image embedding that ends the input. 0 means no prior.
        num_classes: The number of classes.
        standardize: False makes the linear term a plain linear layer.

    Attributes:
        name_vectors: The text embeddings of the class names, ``(num_classes, embedding_size)``.
        name_gain: The weight of each class's zero-shot probability, ``(num_classes,)``.
    """

    name_vectors: Tensor
    name_gain: Tensor

    def __init__(
        self, descriptor_size: int, embedding_size: int, num_classes: int, standardize: bool = True
    ) -> None:
        super().__init__(descriptor_size + embedding_size, num_classes)
        self.register_buffer("name_vectors", torch.zeros(num_classes, embedding_size))
        self.register_buffer("name_gain", torch.zeros(num_classes))
        if not standardize:
            self.gain.fill_(1)

    def forward(self, descriptors: Tensor) -> Tensor:
        """Map ``(..., in_features)`` descriptors to ``(..., num_classes)`` logits."""
        logits = super().forward(descriptors)
        if not self.name_vectors.shape[1]:
            return logits
        prior = compute_zero_shot_probabilities(descriptors, self.name_vectors)
        return logits + self.name_gain * prior
