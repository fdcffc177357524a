# A baseline: a linear classifier on DINOv2's class token, fitted as the default is.
_base_ = "dakb_dinov2_own.py"

model = dict(
    neck=dict(type="ClassToken"),
    head=dict(_delete_=True, type="LinearClsHead", num_classes=None),
)
