"""Check the iterative solver against float64, on a pretrained backbone's maps of real images."""

import argparse
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from PIL import Image
from tensor_cores import emulate_mixed_precision
from torch import Tensor
from torchvision.datasets.folder import is_image_file
from torchvision.transforms import functional as transforms

from dakb_mm.apps.benchmark.measurement import compute_max_errors
from dakb_mm.models import TimmFeatures
from dakb_mm.ops import compute_kernel_matrix, matrix_power, normalize_features
from dakb_mm.ops.power import check_power_settings
from dakb_mm.utils.errors import UserError

GAMMAS = (0, -0.01, -0.1, -0.5)
PRECISIONS: dict[str, Callable[[], AbstractContextManager]] = {
    "float32": nullcontext,
    "float16": emulate_mixed_precision,
}


def sample_image_paths(directory: Path, count: int) -> list[Path]:
    """Return up to ``count`` image paths, evenly spaced in sorted order."""
    paths = sorted(path for path in directory.rglob("*") if is_image_file(path.name))
    return paths[:: max(len(paths) // count, 1)][:count]


@torch.no_grad()
def extract_feature_map(backbone: TimmFeatures, path: Path, size: int) -> Tensor:
    """Return the last feature map of an image's centre crop, ``(1, C, h, w)``."""
    with Image.open(path) as image:
        crop = transforms.center_crop(transforms.resize(image.convert("RGB"), size), size)
    pixels = transforms.pil_to_tensor(crop).float()
    return backbone(transforms.normalize(pixels, backbone.mean, backbone.std)[None])[-1]


def compute_sigmoid_kernels(maps: Tensor) -> Tensor:
    """Return the sigmoid kernel matrix of each map, for each of ``GAMMAS``."""
    features = normalize_features(maps.flatten(2))
    return torch.cat([compute_kernel_matrix(features, gamma=gamma) for gamma in GAMMAS])


def compute_low_rank_kernels(maps: Tensor) -> dict[str, Tensor]:
    """Return kernel matrices with most eigenvalues near zero, where the power is steepest."""
    pooled = functools.partial(torch.nn.functional.adaptive_avg_pool2d, maps[:1])
    return {
        "4 positions": compute_sigmoid_kernels(pooled(2)),
        "1 position, linear kernel": compute_kernel_matrix(pooled(1).flatten(2), "linear"),
        "blank": compute_sigmoid_kernels(0 * maps[:1]),
    }


def format_errors(matrices: Tensor, alpha: float, eps: float, precision: str) -> str:
    """Format the iterative solver's largest value and gradient errors as a table cell."""
    power = functools.partial(matrix_power, alpha=alpha, eps=eps)
    iterative = functools.partial(power, solver="iterative")
    exact = functools.partial(power, solver="eigh")
    with PRECISIONS[precision]():
        return ", ".join(f"{error:.2%}" for error in compute_max_errors(iterative, matrices, exact))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path, help="searched recursively")
    parser.add_argument("--backbone", default="vgg16.tv_in1k", help="a timm name")
    parser.add_argument(
        "--photos", dest="image_count", type=int, default=2, help="images per directory"
    )
    parser.add_argument("--image-size", type=int, default=448)
    parser.add_argument("--alphas", nargs="+", type=float, default=[0.25, 0.5, 0.75])
    parser.add_argument("--eps", type=float, default=1e-3)
    args = parser.parse_args()
    if args.image_count < 1:
        parser.error("--photos must be at least 1")
    image_paths = {
        str(directory): sample_image_paths(directory, args.image_count)
        for directory in args.directories
    }
    for directory, paths in image_paths.items():
        if not paths:
            parser.error(f"found no images under {directory}")
    try:
        for alpha in args.alphas:
            check_power_settings(alpha, args.eps, "iterative")
        backbone = TimmFeatures(args.backbone, pretrained=True, frozen=True)
    except UserError as error:
        parser.error(str(error))

    maps = {
        directory: torch.cat(
            [extract_feature_map(backbone, path, args.image_size) for path in paths]
        )
        for directory, paths in image_paths.items()
    }
    kernels = {directory: compute_sigmoid_kernels(batch) for directory, batch in maps.items()}
    kernels |= compute_low_rank_kernels(next(iter(maps.values())))
    print(f"Worst value and gradient errors against float64, over gamma in {GAMMAS}")
    print("maps", "iterates", *(f"alpha {alpha}" for alpha in args.alphas), sep=" | ")
    for name, matrices in kernels.items():
        for precision in PRECISIONS:
            cells = (format_errors(matrices, alpha, args.eps, precision) for alpha in args.alphas)
            print(name, precision, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
