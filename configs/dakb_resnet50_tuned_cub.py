_base_ = "dakb_vgg16_tuned_cub.py"

model = dict(backbone=dict(model_name="resnet50.tv_in1k"))
# The best result of studies/rate_search.py. The gates learn at 1e-2. The classifier's gain
# makes its 4e-4 equal to a plain classifier's 1.0, and a higher rate degrades the closed-form fit.
optim_wrapper = dict(
    _delete_=True,
    optimizer=dict(type="SGD", lr=2e-3, momentum=0.9, weight_decay=5e-4),
    paramwise_cfg=dict(custom_keys={"neck": dict(lr_mult=5), "head.fc": dict(lr_mult=0.2)}),
)
