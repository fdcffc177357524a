# For the tuned recipes: random resized crops and flips, and a centre crop to test.
_base_ = "cub.py"

_load = dict(type="LoadImageFromFile")
_pack = dict(type="PackInputs")
_augment = [
    dict(type="RandomResizedCrop", scale=448, crop_ratio_range=(0.3, 1.0), backend="pillow"),
    dict(type="RandomFlip", prob=0.5, direction="horizontal"),
]
_crop = [
    dict(type="ResizeEdge", scale=512, edge="short", backend="pillow"),
    dict(type="CenterCrop", crop_size=448),
]

train_dataloader = dict(batch_size=16, dataset=dict(pipeline=[_load, *_augment, _pack]))
val_dataloader = dict(batch_size=16, dataset=dict(pipeline=[_load, *_crop, _pack]))
test_dataloader = dict(batch_size=16, dataset=dict(pipeline=[_load, *_crop, _pack]))
del _load, _pack, _augment, _crop
