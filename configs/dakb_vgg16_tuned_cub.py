# DAKB with our recipe in place of the paper's. See docs/fine_tuning.md.
_base_ = [
    "_base_/models/dakb.py",
    "_base_/datasets/random_crop_448.py",
    "_base_/schedules/tuned.py",
    "_base_/runtime.py",
]

# The head replaces the paper's, so that its classifier standardises its input.
model = dict(
    head=dict(
        _delete_=True,
        type="KernelBilinearHead",
        num_classes=200,
        normalize="global",
        loss=dict(type="LabelSmoothLoss", label_smooth_val=0.1, mode="original"),
    )
)
# The gates learn at 3e-4. The classifier's gain takes the place of a multiplier.
optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=2e-5, weight_decay=0.05),
    paramwise_cfg=dict(custom_keys={"neck": dict(lr_mult=15)}),
)
