_base_ = "centre_crop_448.py"

_load = [dict(type="LoadImageFromFile"), dict(type="Resize", scale=(64, 64))]
_flip = dict(type="RandomFlip", prob=0.5, direction="horizontal")
_pack = dict(type="PackInputs")
_dataset = dict(type="SyntheticBeetles", data_root="data/synthetic_beetles")

train_dataloader = dict(num_workers=0, dataset=dict(pipeline=[*_load, _flip, _pack], **_dataset))
val_dataloader = dict(
    num_workers=0, dataset=dict(split="val", pipeline=[*_load, _pack], **_dataset)
)
test_dataloader = dict(num_workers=0, dataset=dict(pipeline=[*_load, _pack], **_dataset))
val_evaluator = [dict(type="Accuracy", topk=(1,))]
test_evaluator = val_evaluator
del _load, _flip, _pack, _dataset
