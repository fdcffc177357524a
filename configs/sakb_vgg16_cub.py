# Spatial attention alone.
_base_ = "dakb_vgg16_cub.py"

model = dict(neck=dict(channel=False))
