# The datasets' shared settings. A flip is the only augmentation, so stage 1 can be cached.
_crop = [
    dict(type="LoadImageFromFile"),
    # Pillow antialiases when it downscales. OpenCV would alias large images.
    dict(type="ResizeEdge", scale=448, edge="short", backend="pillow"),
    dict(type="CenterCrop", crop_size=448),
]
_flip = dict(type="RandomFlip", prob=0.5, direction="horizontal")
_pack = dict(type="PackInputs")

# The runner chooses the number of workers to suit the machine.
_loader = dict(batch_size=20)
train_dataloader = dict(
    dataset=dict(split="train", pipeline=[*_crop, _flip, _pack]),
    sampler=dict(type="DefaultSampler", shuffle=True),
    **_loader,
)
# The benchmarks have no validation split. This only monitors the test split: no epoch is selected.
val_dataloader = dict(
    dataset=dict(split="test", pipeline=[*_crop, _pack]),
    sampler=dict(type="DefaultSampler", shuffle=False),
    **_loader,
)
test_dataloader = dict(
    dataset=dict(split="test", pipeline=[*_crop, _pack]),
    sampler=dict(type="DefaultSampler", shuffle=False),
    **_loader,
)
val_evaluator = [dict(type="Accuracy", topk=(1, 5))]
test_evaluator = val_evaluator
del _crop, _flip, _pack, _loader
