# All layers train from the first epoch.
train_cfg = dict(type="TwoStageTrainLoop", max_epochs=100, stage1_epochs=0, val_interval=5)
optim_wrapper = dict(optimizer=dict(type="SGD", lr=1e-3, momentum=0.9, weight_decay=5e-4))
param_scheduler = [dict(type="CosineAnnealingLR", eta_min=0)]

val_cfg = dict()
test_cfg = dict()
auto_scale_lr = dict(base_batch_size=16)
