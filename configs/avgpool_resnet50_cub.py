# The baseline: global average pooling and a linear classifier, trained the same way.
_base_ = ["_base_/datasets/cub.py", "_base_/schedules/two_stage.py", "_base_/runtime.py"]

model = dict(
    type="FineGrainedClassifier",
    backbone=dict(type="TimmFeatures", model_name="resnet50.tv_in1k", pretrained=True),
    neck=dict(type="GlobalAveragePooling"),
    head=dict(type="LinearClsHead", num_classes=200),
)
# These features are not unit length, so they need a far lower learning rate. It was
# cross-validated on training images.
train_cfg = dict(stage1_optimizer=dict(lr=1e-3))
