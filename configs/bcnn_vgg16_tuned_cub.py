# B-CNN with the recipe of dakb_vgg16_tuned_cub.
_base_ = "dakb_vgg16_tuned_cub.py"

model = dict(
    neck=None,
    head=dict(
        _delete_=True,
        type="BilinearHead",
        num_classes=200,
        loss=dict(type="LabelSmoothLoss", label_smooth_val=0.1, mode="original"),
    ),
)
