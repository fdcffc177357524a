"""Tiny data and tiny runs."""

import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from mmengine.hooks import Hook
from mmpretrain.structures import DataSample
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from dakb_cli import main
from dakb_mm.apis import load_config
from dakb_mm.checkpoints import read_checkpoint
from dakb_mm.datasets.base import get_image_records

REPOSITORY = Path(__file__).parent.parent
CLASSES = ("finch", "gull", "wren")
HOSTILE_CLASSES = ("<img src=x onerror=alert(1)>", "=1+1", "海鸥 \"$x$\", 'b'")
NO_WORKERS = {f"{name}_dataloader.num_workers": 0 for name in ("train", "val", "test")}
TINY = {
    "model.backbone.model_name": "test_resnet",
    "model.backbone.pretrained": False,
    "model.backbone.out_indices": (2,),
    "train_cfg.stage1_epochs": 2,
    "train_cfg.max_epochs": 4,
    "train_dataloader.batch_size": 4,
    "default_hooks.checkpoint.interval": 1,
    "precision": "full",
    **NO_WORKERS,
}
TINY_FLAGS = ["--image-size", "32", "--cfg-options"]
TINY_FLAGS += [f"{name}={value}".replace(" ", "") for name, value in TINY.items()]


class InterruptAtEpoch(Hook):
    """Interrupts a run once it has done this many epochs."""

    def __init__(self, epoch):
        self.epoch = epoch

    def before_train_epoch(self, runner):
        if runner.epoch == self.epoch:
            raise KeyboardInterrupt


class PickledCall:
    """Pickles as a call of a function."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def run_dakb(*arguments):
    return main(list(map(str, arguments)))


def add_png_comment(path):
    """Change a PNG file's bytes and not its pixels, as a photo manager does."""
    (tags := PngInfo()).add_text("Comment", "five stars")
    Image.open(path).copy().save(path, pnginfo=tags)


def read_files(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if path.name != ".dakb_lock"}


def write_image(path, tint=0, size=(40, 36)):
    """Noise that differs with the path, and is strong in colour channel ``tint``."""
    rng = np.random.default_rng(zlib.crc32("/".join(path.parts[-3:]).encode()))
    pixels = rng.integers(0, 100, (size[1], size[0], 3), dtype=np.uint8)
    pixels[..., tint % 3] += 150
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def write_images(root, counts, classes=CLASSES):
    """``counts`` maps a split's directory, or '' for none, to the images in each class."""
    for split, count in counts.items():
        for tint, name in enumerate(classes):
            for index in range(count):
                write_image(root / split / name / f"{index}.png", tint)
    return root


def build_tiny_config(data_root, work_dir, options=None):
    options = {**TINY, **(options or {})}
    return load_config(
        "dakb_convnext_own", data_root=data_root, work_dir=work_dir, image_size=32, options=options
    )


def build_tiny_pyramid_config(data_root, work_dir):
    """The pyramid's model and schedule, on ``tiny_config``'s data at 64 px."""
    options = {
        "model.backbone.model_name": "test_convnext",
        "model.backbone.pretrained": False,
        "model.neck.out_channels": 16,
        "model.head.num_classes": 3,
        "train_cfg.max_epochs": 2,
        "precision": "full",
    }
    cfg = load_config("pyramid_lstm_resnet50_cub", work_dir=work_dir, options=options)
    data = load_config("dakb_convnext_own", data_root=data_root, image_size=64, options=TINY)
    cfg.update({key: data[key] for key in data if key.endswith(("_dataloader", "_evaluator"))})
    return cfg


def build_data_samples(*labels):
    return [DataSample().set_gt_label(label) for label in labels]


def read_weights(checkpoint):
    return read_checkpoint(checkpoint).weights


def find_changed_weights(before, after):
    """The names of the tensors that differ between two state dicts."""
    return {name for name in before if not torch.equal(before[name], after[name])}


def run_command(*args, cwd, **environment):
    """In a fresh process, on the CPU."""
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **environment}
    command = list(map(str, args))
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=300)


def run_python(*args, cwd):
    return run_command(sys.executable, *args, cwd=cwd)


TINY_VIT = {
    "model.backbone.model_name": "test_vit",
    "model.backbone.pretrained": False,
    "model.head.reduced_channels": 8,
    "precision": "full",
}


def build_closed_form_config(data_root, work_dir, options=None, **changes):
    """The default recipe, on a tiny ViT."""
    kwargs = {"data_root": data_root, "work_dir": work_dir, "image_size": 32, **changes}
    return load_config("dakb_dinov2_own", options={**TINY_VIT, **(options or {})}, **kwargs)


def get_image_paths(dataset):
    return [image.path for image in get_image_records(dataset)]


def _tiny_branch(name, **options):
    sizes = {"depth": 1, "embed_dim": 32, "num_heads": 2, "img_size": 32, "patch_size": 8}
    return {
        f"model.branches.{name}.backbone.pretrained": False,
        f"model.branches.{name}.backbone.timm_options": sizes | options,
        f"model.branches.{name}.head.reduced_channels": 8,
    }


# The default config with both networks shrunk. It needs the fixture `encoded_class_names`.
TINY_DEFAULT = _tiny_branch("dinov2", init_values=1.0) | _tiny_branch("siglip") | NO_WORKERS
