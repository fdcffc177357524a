# The same rows for a CPU: a frozen backbone, whose feature maps all rows share, and few epochs.
_base_ = "dakb_tables.py"

image_size = 224
options = {
    "model.backbone.frozen": True,
    "train_cfg.stage1_epochs": 20,
    "train_cfg.max_epochs": 22,
    # In two epochs the paper's SGD would leave the gates where they started.
    "optim_wrapper": dict(
        _delete_=True,
        optimizer=dict(type="Adam", lr=1e-5),
        paramwise_cfg=dict(custom_keys=dict(neck=dict(lr_mult=30))),
    ),
}
