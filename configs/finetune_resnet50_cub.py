# The pyramid's baseline: plain fine-tuning, with the same images and schedule.
_base_ = "pyramid_lstm_resnet50_cub.py"

model = dict(
    _delete_=True,
    type="FineGrainedClassifier",
    backbone=dict(type="TimmFeatures", model_name="resnet50.tv_in1k", pretrained=True),
    neck=dict(type="GlobalAveragePooling"),
    head=dict(type="LinearClsHead", num_classes=200),
)
# A linear classifier did best at this learning rate on held-out training images.
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(head=dict(lr_mult=3))))
