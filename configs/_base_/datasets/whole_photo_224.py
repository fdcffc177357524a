# The whole image, resized to a square. A centre crop would discard half of a long leaf.
_load = [
    dict(type="LoadImageFromFile"),
    # Pillow antialiases when it downscales. OpenCV would alias large images.
    dict(type="Resize", scale=(224, 224), interpolation="bicubic", backend="pillow"),
]
# Only fine-tuning flips. The closed-form fit uses the test pipeline.
_flip = dict(type="RandomFlip", prob=0.5, direction="horizontal")
_pack = dict(type="PackInputs")
_dataset = dict(type="OwnImages", data_root=None, holdout=0.0)

train_dataloader = dict(
    batch_size=20,
    dataset=dict(split="train", pipeline=[*_load, _flip, _pack], **_dataset),
    sampler=dict(type="DefaultSampler", shuffle=True),
)
val_dataloader = dict(
    batch_size=20,
    dataset=dict(split="val", pipeline=[*_load, _pack], **_dataset),
    sampler=dict(type="DefaultSampler", shuffle=False),
)
test_dataloader = dict(
    batch_size=20,
    dataset=dict(split="test", pipeline=[*_load, _pack], **_dataset),
    sampler=dict(type="DefaultSampler", shuffle=False),
)
# No top-5, which needs five classes.
val_evaluator = [dict(type="Accuracy", topk=(1,)), dict(type="MeanClassAccuracy")]
test_evaluator = val_evaluator
del _load, _flip, _pack, _dataset
