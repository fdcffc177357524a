# Kernel pooling (Cui et al. 2017).
_base_ = "bcnn_vgg16_cub.py"

model = dict(head=dict(type="KernelPoolingHead", order=4, sketch_size=4096))
