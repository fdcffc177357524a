"""Score each pass of a refinement model, and its zoom box against CUB's bird boxes."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import torch
from torch import Tensor
from torchvision.ops import box_area, box_iou
from tqdm import tqdm

from dakb_mm.apis.predictor import Predictor
from dakb_mm.apis.testing import build_stored_dataset
from dakb_mm.datasets.base import get_image_records
from dakb_mm.datasets.cub import read_cub_boxes
from dakb_mm.datasets.transforms.processing import LoadImage
from dakb_mm.features.batching import normalize_crops
from dakb_mm.models import RefinementClassifier, contract


def compute_centre_boxes(boxes: Tensor, size: Sequence[int]) -> Tensor:
    """Return centred ``(B, 4)`` boxes with the image's aspect ratio and the areas of ``boxes``."""
    extent = boxes.new_tensor([size[1], size[0]])
    scale = (box_area(boxes) / extent.prod()).sqrt().unsqueeze(1)
    return torch.cat([extent * (1 - scale), extent * (1 + scale)], dim=1) / 2


def compute_coverage_and_iou(boxes: Tensor, objects: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each row, the fraction of the object's box inside ``boxes``, and their IoU."""
    iou = box_iou(boxes, objects).diagonal()
    intersection = iou * (box_area(boxes) + box_area(objects)) / (1 + iou)
    return intersection / box_area(objects), iou


@torch.no_grad()
def measure_image(predictor: Predictor, path: str, label: int, bird_box: list[float]) -> Tensor:
    """Return the coverage and IoU of both boxes, the zoom box's area, and each pass's accuracy."""
    # Decode at full size, since the bird's box is in the original image's pixels.
    crop = predictor.preprocessing.crop(LoadImage(srgb=predictor.preprocessing.srgb).read(path))
    network = cast(RefinementClassifier, predictor.network)
    inputs = normalize_crops(predictor.network, [crop.pixels])
    size = inputs.shape[2:]
    box = network.compute_refinement(inputs).box.cpu()
    boxes = torch.from_numpy(
        crop.map_boxes_to_image(torch.cat([box, compute_centre_boxes(box, size)]).numpy())
    )
    coverage, iou = compute_coverage_and_iou(boxes, torch.tensor([bird_box, bird_box]))
    pass_logits = predictor.network.head.fc(
        contract.extract_pass_embeddings(predictor.network, inputs)
    )[0].cpu()
    is_correct = torch.cat([pass_logits, pass_logits.mean(0, keepdim=True)]).argmax(1) == label
    return torch.cat([coverage, iou, box_area(box) / size.numel(), is_correct])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a checkpoint or a work dir")
    parser.add_argument("cub", type=Path, help="the root of CUB-200-2011, for its boxes")
    parser.add_argument("--split", choices=("val", "test"), default="test")
    args = parser.parse_args()

    predictor = Predictor(args.model)
    samples = get_image_records(build_stored_dataset(predictor, args.split))
    bird_boxes = {Path(path).name: box for path, box in read_cub_boxes(args.cub).items()}
    rows = []
    for sample in tqdm(samples):
        label = predictor.classes.index(sample.label)
        rows.append(
            measure_image(predictor, sample.path, label, bird_boxes[Path(sample.path).name])
        )
    means = torch.stack(rows).mean(0)
    coverage, centre_coverage, iou, centre_iou, area, first, second, top1 = means
    print(f"{len(rows)} images, top-1 {top1:.1%}: first pass {first:.1%}, second {second:.1%}")
    print(f"Zoom box ({area:.1%} of the crop): covers {coverage:.1%} of the bird, IoU {iou:.3f}")
    print(f"Centre box of that area: covers {centre_coverage:.1%}, IoU {centre_iou:.3f}")


if __name__ == "__main__":
    main()
