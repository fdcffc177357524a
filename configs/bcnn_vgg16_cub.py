# B-CNN (Lin, RoyChowdhury and Maji 2015).
_base_ = "dakb_vgg16_cub.py"

model = dict(
    neck=None, head=dict(_delete_=True, type="BilinearHead", num_classes=200, standardize=False)
)
