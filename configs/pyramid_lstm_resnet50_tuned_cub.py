# The pyramid with our recipe in place of the paper's. See docs/pyramid.md.
_base_ = "finetune_resnet50_tuned_cub.py"

model = dict(
    type="RefinementClassifier",
    backbone=dict(out_indices=(-3, -2, -1)),
    neck=dict(type="AttentionPyramid", shortcut=True),
    head=dict(type="AttentionLSTMHead", shortcut=True),
    # Larger regions that may overlap crop less of the object.
    anchor_sides=(128, 192, 256),
    nms_iou=0.5,
)
# New layers learn at 1e-2.
optim_wrapper = dict(
    _delete_=True,
    optimizer=dict(type="SGD", lr=1e-2, momentum=0.9, weight_decay=5e-4),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.2))),
)
