"""The kernelized bilinear pooling that the neck and the head share."""

from typing import Any

from torch import Tensor, nn

from ...ops.pooling import (
    KERNELS,
    NORMALIZATIONS,
    append_first_order,
    build_triangle_index,
    kernel_bilinear_pool,
)
from ...ops.power import can_iterate, check_power_settings
from ...utils.errors import UserError, require_at_least, require_choice
from .channel_reduction import ChannelReduction
from .feature_maps import FeatureMaps


class KernelBilinearMixin(nn.Module):
    """Adds the pooling to a module that has ``in_channels``, ``reduction`` and ``pooled_channels``.

    It is a mixin and not a submodule, because the head's parameter names are stored.

    Attributes:
        descriptor_size: The length of the descriptor.
    """

    in_channels: int
    reduction: ChannelReduction | None
    pooled_channels: int
    triangle: Tensor

    def _configure_pooling(
        self,
        kernel: str,
        theta: float,
        gamma: float,
        alpha: float,
        normalize: str,
        solver: str,
        eps: float,
        degree: int,
        first_order: float,
    ) -> None:
        require_choice("kernel", kernel, KERNELS)
        require_choice("normalize", normalize, NORMALIZATIONS)
        check_power_settings(alpha, eps, solver)
        if not theta > 0:
            raise UserError(f"theta must be above 0, not {theta!r}")
        require_at_least("degree", degree, 1)
        if not 0 <= first_order <= 1:
            raise UserError(f"first_order must be from 0 to 1, not {first_order!r}")
        if solver == "newton_schulz" and kernel != "linear":
            raise UserError(
                "newton_schulz can diverge on a kernel's negative eigenvalues: "
                "use solver='auto', or kernel='linear'"
            )
        self.solver = solver
        self.first_order = first_order
        self.ignores_channel_scales = normalize == "channel" and self.reduction is None
        self.pooling: dict[str, Any] = {
            "kernel": kernel,
            "theta": theta,
            "gamma": gamma,
            "alpha": alpha,
            "eps": eps,
            "normalize": normalize,
            "degree": degree,
        }
        self.register_buffer(
            "triangle", build_triangle_index(self.pooled_channels), persistent=False
        )
        self.descriptor_size = len(self.triangle) + (self.in_channels if first_order else 0)

    @classmethod
    def settings(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        # The weight shapes already determine the reduced channel count.
        settings = {name: value for name, value in arguments.items() if name != "reduced_channels"}
        # The other solvers all compute the same function.
        solver = "newton_schulz" if arguments["solver"] == "newton_schulz" else "auto"
        return {**settings, "solver": solver}

    def prepare_export(self) -> None:
        if self.solver == "newton_schulz":
            return
        alpha = self.pooling["alpha"]
        eps = self.pooling["eps"]
        if not can_iterate(alpha, eps):
            raise UserError(
                f"cannot export alpha={alpha} with eps={eps}: that needs an eigendecomposition, "
                "which ONNX lacks. Train with alpha >= 0.25 and eps >= 1e-4"
            )
        self.solver = "iterative"

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.pooling.items())

    def _compute_descriptor(self, features: Tensor, feats: FeatureMaps) -> Tensor:
        """Pool ``features``, the reduced last map of ``feats``, into ``(B, descriptor_size)``."""
        descriptor = kernel_bilinear_pool(
            features, solver=self.solver, triangle=self.triangle, **self.pooling
        )
        if not self.first_order:
            return descriptor
        if feats[0].shape[1] != self.in_channels:
            raise UserError("first_order needs one feature stage: set one backbone.out_indices")
        return append_first_order(descriptor, feats[0], self.first_order)
