# The kernel module with no attention.
_base_ = "dakb_vgg16_cub.py"

model = dict(neck=None)
