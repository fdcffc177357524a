"""Compare our neck and head with average pooling, in MMPretrain's and timm's standard loops."""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from mmengine.runner import Runner
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from dakb_mm.apps.compare.tables import format_gain, format_markdown_table
from dakb_mm.evaluation.functional.intervals import compute_paired_difference
from dakb_mm.utils.devices import choose_device, get_half_dtype

# Each backbone's channel count, and its timm name with our neck and head.
BACKBONES = {
    "resnet18.tv_in1k": (512, "dakb_resnet18"),
    "resnet50.tv_in1k": (2048, "dakb_resnet50"),
    "vit_small_patch14_reg4_dinov2.lvd142m": (384, "dakb_dinov2_small"),
}
BATCH_SIZE = 32
DEVICE = choose_device()


def get_optimizer_kwargs(name: str, backbone: str) -> dict[str, Any]:
    """Return one learning rate for all layers. A pretrained ViT needs a lower one with any head."""
    is_vit = backbone.startswith("vit")
    if name == "SGD":
        return {"lr": 1e-4 if is_vit else 1e-2, "momentum": 0.9, "weight_decay": 1e-4}
    return {"lr": 2e-5 if is_vit else 3e-4, "weight_decay": 0.05}


def create_autocast() -> torch.autocast:
    """Return a bfloat16 autocast context, disabled if the device lacks bfloat16."""
    return torch.autocast(DEVICE.type, torch.bfloat16, get_half_dtype(DEVICE) == torch.bfloat16)


def train_in_mmpretrain(
    root: Path, backbone: str, use_dakb: bool, optimizer: str, args: argparse.Namespace
) -> list[bool]:
    """Train with MMPretrain's own classes, and return whether each test prediction is correct."""
    class_count = len(ImageFolder(root / "train").classes)
    sizes = {"num_classes": class_count, "in_channels": BACKBONES[backbone][0]}
    neck = {"type": "DualAttention", "in_channels": sizes["in_channels"]}
    model = {
        "type": "ImageClassifier",
        "backbone": {"type": "TimmFeatures", "model_name": backbone, "pretrained": True},
        "neck": neck if use_dakb else {"type": "GlobalAveragePooling"},
        "head": {"type": "KernelBilinearHead" if use_dakb else "LinearClsHead", **sizes},
        "data_preprocessor": {"mean": [124, 116, 104], "std": [58, 57, 57], "to_rgb": True},
    }
    crop = {"type": "RandomResizedCrop", "scale": args.image_size, "crop_ratio_range": (0.5, 1)}
    transforms = {
        "train": [{**crop, "backend": "pillow"}, {"type": "RandomFlip", "prob": 0.5}],
        "test": [
            {"type": "ResizeEdge", "scale": args.image_size, "backend": "pillow"},
            {"type": "CenterCrop", "crop_size": args.image_size},
        ],
    }
    train, test = (
        {
            "dataset": {
                "type": "CustomDataset",
                "data_root": str(root / split),
                "pipeline": [
                    {"type": "LoadImageFromFile"},
                    *transforms[split],
                    {"type": "PackInputs"},
                ],
            },
            "sampler": {"type": "DefaultSampler", "shuffle": split == "train"},
            "collate_fn": {"type": "default_collate"},
            "batch_size": BATCH_SIZE,
        }
        for split in transforms
    )
    wrapper = {"optimizer": {"type": optimizer, **get_optimizer_kwargs(optimizer, backbone)}}
    if get_half_dtype(DEVICE) == torch.bfloat16:
        wrapper |= {"type": "MixedPrecisionOptimWrapper", "device_type": DEVICE.type}  # type: ignore[dict-item]
    with tempfile.TemporaryDirectory() as work_dir:
        runner = Runner(
            model,
            work_dir,
            train_dataloader=train,
            train_cfg={"by_epoch": True, "max_epochs": args.epochs},
            optim_wrapper=wrapper,
            param_scheduler={
                "type": "CosineAnnealingLR",
                "eta_min": 0,
                "end": args.epochs,
                "convert_to_iter_based": True,
            },
            default_hooks={"checkpoint": None},  # type: ignore[dict-item]
            default_scope="mmpretrain",
            randomness={"seed": 0},
            log_level="ERROR",
        )
        trained: Any = runner.train().eval()
        with torch.no_grad(), create_autocast():
            batches = [trained.test_step(batch) for batch in runner.build_dataloader(test)]
    return [bool(sample.pred_label == sample.gt_label) for batch in batches for sample in batch]


def train_in_timm(
    root: Path, backbone: str, use_dakb: bool, optimizer: str, args: argparse.Namespace
) -> list[bool]:
    """Train a timm model in a plain loop, and return whether each test prediction is correct."""
    torch.manual_seed(0)
    transform_kwargs: dict[str, Any] = {
        "input_size": args.image_size,
        "scale": (0.5, 1),
        "color_jitter": None,
        "crop_pct": 1,
    }
    train, test = (
        ImageFolder(
            root / split,
            timm.data.create_transform(is_training=split == "train", **transform_kwargs),
        )
        for split in ("train", "test")
    )
    vit_kwargs = {
        "dynamic_img_size": True,
        "dynamic_img_pad": True,
        "global_pool": "avg",
        "fc_norm": False,
    }
    options: dict[str, Any] = vit_kwargs if backbone.startswith("vit") and not use_dakb else {}
    name = BACKBONES[backbone][1] if use_dakb else backbone
    model = timm.create_model(name, True, num_classes=len(train.classes), **options)
    model.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    batches = DataLoader(train, BATCH_SIZE, shuffle=True)
    torch_optimizer = getattr(torch.optim, optimizer)(
        model.parameters(), **get_optimizer_kwargs(optimizer, backbone)
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(
        torch_optimizer, args.epochs * len(batches)
    )
    for _ in range(args.epochs):
        for images, labels in batches:
            with create_autocast():
                loss = F.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE))
            loss.backward()
            torch_optimizer.step()
            torch_optimizer.zero_grad()
            scheduler.step()
    with torch.no_grad(), create_autocast():
        predictions = [
            model.eval()(images.to(DEVICE)).argmax(1).cpu()
            for images, _ in DataLoader(test, BATCH_SIZE)
        ]
    return (torch.cat(predictions) == torch.tensor(test.targets)).tolist()


LOOPS = {"MMPretrain": train_in_mmpretrain, "timm": train_in_timm}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("roots", nargs="+", type=Path, help="each with train/ and test/")
    parser.add_argument("--backbones", nargs="+", choices=BACKBONES, default=list(BACKBONES))
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--all", action="store_true", help="both optimisers in both loops")
    args = parser.parse_args()

    rows = []
    for backbone, (root_index, root) in itertools.product(args.backbones, enumerate(args.roots)):
        for pair_index, (loop, optimizer) in enumerate(itertools.product(LOOPS, ("SGD", "AdamW"))):
            # Otherwise the loops swap optimisers from one dataset to the next, at half the cost.
            if not args.all and (pair_index in (0, 3)) == root_index % 2:
                continue
            average = LOOPS[loop](root, backbone, False, optimizer, args)
            ours = LOOPS[loop](root, backbone, True, optimizer, args)
            row = {"Backbone": backbone, "Data": root.name, "Loop": loop, "Optimiser": optimizer}
            for name, is_correct in (("Average pooling", average), ("Ours", ours)):
                row[name] = f"{100 * sum(is_correct) / len(is_correct):.1f}"
            rows.append(row | {"Gain": format_gain(compute_paired_difference(ours, average))})
            lines = format_markdown_table(rows)
            new_lines = lines if len(rows) == 1 else lines[-1:]
            print(*new_lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
