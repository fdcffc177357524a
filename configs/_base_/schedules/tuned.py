# The closed-form fit (direct_fit) counts as epoch 1, and 12 epochs of fine-tuning follow.
train_cfg = dict(
    type="TwoStageTrainLoop", max_epochs=13, stage1_epochs=1, direct_fit=True, val_interval=4
)
param_scheduler = [dict(type="WarmUpCosineLR", warm_up=0.05, by_epoch=False)]

val_cfg = dict()
test_cfg = dict()
auto_scale_lr = dict(base_batch_size=16)
