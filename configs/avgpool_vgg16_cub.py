_base_ = "avgpool_resnet50_cub.py"

model = dict(backbone=dict(model_name="vgg16.tv_in1k"))
# The best of 1e-3, 3e-3 and 1e-2 on held-out training images.
train_cfg = dict(stage1_optimizer=dict(lr=1e-2))
