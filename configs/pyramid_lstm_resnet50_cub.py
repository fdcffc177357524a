_base_ = ["_base_/datasets/cub.py", "_base_/schedules/cosine.py", "_base_/runtime.py"]

# bottom_up, refine, lstm and gate are the four steps of the paper's ablation.
model = dict(
    type="RefinementClassifier",
    backbone=dict(
        type="TimmFeatures",
        model_name="resnet50.tv_in1k",
        pretrained=True,
        out_indices=(-3, -2, -1),
    ),
    neck=dict(type="AttentionPyramid", out_channels=256, bottom_up=True),
    refine=True,
    head=dict(type="AttentionLSTMHead", num_classes=200, lstm=True, gate=True),
)

# The margin around the crop lets it shift without padding.
_load = [
    dict(type="LoadImageFromFile"),
    dict(type="ResizeEdge", scale=512, edge="short", backend="pillow"),
]
_augment = [
    dict(type="ShiftedCenterCrop", crop_size=448, sideways=5, vertical=3),
    dict(type="RandomFlip", prob=0.5, direction=["horizontal", "vertical"]),
]
_crop = dict(type="CenterCrop", crop_size=448)
_pack = dict(type="PackInputs")

train_dataloader = dict(batch_size=16, dataset=dict(pipeline=[*_load, *_augment, _pack]))
val_dataloader = dict(batch_size=16, dataset=dict(pipeline=[*_load, _crop, _pack]))
test_dataloader = dict(batch_size=16, dataset=dict(pipeline=[*_load, _crop, _pack]))
del _load, _augment, _crop, _pack
