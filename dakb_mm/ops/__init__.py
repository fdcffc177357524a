"""The mathematics of the models, as pure functions of tensors."""

from .attention import compute_channel_gate, compute_spatial_gate
from .baseline_pooling import bilinear_pool, random_maclaurin_pool, taylor_pool, tensor_sketch_pool
from .pooling import (
    compute_kernel_matrix,
    extract_upper_triangle,
    kernel_bilinear_pool,
    normalize_features,
)
from .power import matrix_power
from .roi_refinement import RoiRefinement, compute_roi_refinement

__all__ = [
    "RoiRefinement",
    "bilinear_pool",
    "compute_channel_gate",
    "compute_kernel_matrix",
    "compute_roi_refinement",
    "compute_spatial_gate",
    "extract_upper_triangle",
    "kernel_bilinear_pool",
    "matrix_power",
    "normalize_features",
    "random_maclaurin_pool",
    "taylor_pool",
    "tensor_sketch_pool",
]
