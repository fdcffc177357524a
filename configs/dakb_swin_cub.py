_base_ = "dakb_vgg16_cub.py"

model = dict(backbone=dict(model_name="swin_tiny_patch4_window7_224.ms_in22k"))
