# The same rows for a CPU.
_base_ = "pyramid_ablation.py"

image_size = 224
options = {"model.backbone.model_name": "resnet18.tv_in1k", "train_cfg.max_epochs": 6}
