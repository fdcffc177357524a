# Plain fine-tuning with our recipe: the baseline of the other tuned configs.
_base_ = ["_base_/datasets/random_crop_448.py", "_base_/schedules/tuned.py", "_base_/runtime.py"]

model = dict(
    type="FineGrainedClassifier",
    backbone=dict(type="TimmFeatures", model_name="resnet50.tv_in1k", pretrained=True),
    neck=dict(type="GlobalAveragePooling"),
    head=dict(
        type="LinearClsHead",
        num_classes=200,
        loss=dict(type="LabelSmoothLoss", label_smooth_val=0.1, mode="original"),
    ),
)
# The best result of studies/rate_search.py. The classifier learns at 9e-4.
optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=3e-4, weight_decay=0.05),
    paramwise_cfg=dict(custom_keys={"head.fc": dict(lr_mult=3)}),
)
