# Both stages on synthetic images, on a CPU, with nothing to download.
_base_ = [
    "_base_/models/dakb.py",
    "_base_/datasets/synthetic.py",
    "_base_/schedules/two_stage.py",
    "_base_/runtime.py",
]

# The first two blocks of an untrained VGG-11.
model = dict(
    backbone=dict(model_name="vgg11", pretrained=False, out_indices=(1,)),
    head=dict(num_classes=8),
)
train_cfg = dict(stage1_epochs=15, max_epochs=25)
optim_wrapper = dict(optimizer=dict(lr=1e-2))
