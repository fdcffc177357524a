_base_ = "centre_crop_448.py"

_crop = [
    dict(type="LoadImageFromFile"),
    dict(type="ResizeEdge", scale=224, edge="short", backend="pillow"),
    dict(type="CenterCrop", crop_size=224),
]
_flip = dict(type="RandomFlip", prob=0.5, direction="horizontal")
_pack = dict(type="PackInputs")
_dataset = dict(type="OwnImages", data_root=None, holdout=0.2)

train_dataloader = dict(dataset=dict(pipeline=[*_crop, _flip, _pack], **_dataset))
val_dataloader = dict(dataset=dict(split="val", pipeline=[*_crop, _pack], **_dataset))
test_dataloader = dict(dataset=dict(pipeline=[*_crop, _pack], **_dataset))
# No top-5, which needs five classes.
val_evaluator = [dict(type="Accuracy", topk=(1,)), dict(type="MeanClassAccuracy")]
test_evaluator = val_evaluator
del _crop, _flip, _pack, _dataset
