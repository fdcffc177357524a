# The closed-form fit (direct_fit) counts as epoch 1, and there is no stage 2.
train_cfg = dict(
    type="TwoStageTrainLoop", max_epochs=1, stage1_epochs=1, direct_fit=True, val_interval=1
)
# For --fine-tune. The learning rate is low, since the dataset is small.
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=2e-6, weight_decay=0.05))
param_scheduler = [dict(type="CosineAnnealingLR", eta_min=0)]

val_cfg = dict()
test_cfg = dict()
auto_scale_lr = dict(base_batch_size=20)
