_base_ = "dakb_vgg16_cub.py"

model = dict(backbone=dict(model_name="convnext_tiny.fb_in22k"))
