# The same rows for a CPU: ResNet-18 at 160 px with ResNet-50's recipes, fewer epochs, and 128
# channels to pool.
_base_ = "tuned_claims.py"

image_size = 160
options = {"model.backbone.model_name": "resnet18.tv_in1k", "train_cfg.max_epochs": 7}
_narrow = {"model.head.reduced_channels": 128}
_narrow_bcnn = dict(config="bcnn_resnet50_tuned_cub", options=_narrow)
_narrow_dakb = dict(config="dakb_resnet50_tuned_cub", options=_narrow)
rows = {
    **dict.fromkeys(("B-CNN", "iSQRT-COV"), _narrow_bcnn),
    **dict.fromkeys(("Kernel alone", "DAKB, channel", "DAKB, global"), _narrow_dakb),
}
