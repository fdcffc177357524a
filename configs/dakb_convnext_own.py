# For a custom dataset: smaller and faster than dakb_best_own.
_base_ = [
    "_base_/models/dakb.py",
    "_base_/datasets/own.py",
    "_base_/schedules/two_stage.py",
    "_base_/runtime.py",
]

# `dakb train` and `dakb test` take num_classes from the data.
model = dict(backbone=dict(model_name="convnext_tiny.fb_in22k"), head=dict(num_classes=None))
# Stage 1 alone, which a CPU finishes in minutes. Raise max_epochs to fine-tune.
train_cfg = dict(max_epochs=55)
default_hooks = dict(checkpoint=dict(interval=5))
