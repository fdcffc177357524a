# B-CNN with the recipe of dakb_resnet50_tuned_cub.
_base_ = "bcnn_vgg16_tuned_cub.py"

model = dict(backbone=dict(model_name="resnet50.tv_in1k"))
optim_wrapper = dict(
    _delete_=True,
    optimizer=dict(type="SGD", lr=2e-3, momentum=0.9, weight_decay=5e-4),
    paramwise_cfg=dict(custom_keys={"head.fc": dict(lr_mult=0.2)}),
)
