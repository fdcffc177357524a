_base_ = "avgpool_resnet50_cub.py"

model = dict(backbone=dict(model_name="convnext_tiny.fb_in22k"))
train_cfg = dict(stage1_optimizer=dict(lr=3e-3))
