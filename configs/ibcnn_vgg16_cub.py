# Improved B-CNN (Lin and Maji 2017).
_base_ = "bcnn_vgg16_cub.py"

model = dict(head=dict(method="improved"))
