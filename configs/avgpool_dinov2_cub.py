# Average pooling on a frozen DINOv2. The classifier sees the mean patch, and not the class token.
_base_ = "dakb_best_cub.py"

model = dict(
    _delete_=True,
    type="FineGrainedClassifier",
    backbone=dict(
        type="TimmFeatures", model_name="vit_base_patch14_reg4_dinov2.lvd142m", pretrained=True
    ),
    neck=dict(type="GlobalAveragePooling"),
    head=dict(type="LinearClsHead", num_classes=200),
)
