# The paper's schedule: 55 epochs of the classifier alone, then 30 of all layers.
train_cfg = dict(
    type="TwoStageTrainLoop",
    max_epochs=85,
    stage1_epochs=55,
    stage1_optimizer=dict(type="SGD", lr=1.0, momentum=0.9, weight_decay=1e-8),
    val_interval=5,
)
# Stage 2.
optim_wrapper = dict(optimizer=dict(type="SGD", lr=1e-3, momentum=0.9, weight_decay=1e-5))
param_scheduler = []

val_cfg = dict()
test_cfg = dict()
auto_scale_lr = dict(base_batch_size=20)
