_base_ = "centre_crop_448.py"

_crop = [
    dict(type="LoadImageFromFile"),
    dict(type="CropBottom", pixels=20),
    dict(type="ResizeEdge", scale=512, edge="short", backend="pillow"),
    dict(type="CenterCrop", crop_size=448),
]
_flip = dict(type="RandomFlip", prob=0.5, direction="horizontal")
_pack = dict(type="PackInputs")
_dataset = dict(type="Aircraft100", data_root="data/fgvc-aircraft-2013b")

train_dataloader = dict(dataset=dict(pipeline=[*_crop, _flip, _pack], **_dataset))
val_dataloader = dict(dataset=dict(pipeline=[*_crop, _pack], **_dataset))
test_dataloader = dict(dataset=dict(pipeline=[*_crop, _pack], **_dataset))
val_evaluator = [dict(type="Accuracy", topk=(1, 5)), dict(type="MeanClassAccuracy")]
test_evaluator = val_evaluator
del _crop, _flip, _pack, _dataset
