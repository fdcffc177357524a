# The pooling of iSQRT-COV (Li et al. 2018), at unit length so that it shares this schedule.
_base_ = "bcnn_vgg16_cub.py"

model = dict(head=dict(method="isqrt"))
