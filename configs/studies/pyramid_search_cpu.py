# Variations of the pyramid, at a scale for a CPU. Run it with --holdout.
image_size = 160
options = {"model.backbone.model_name": "resnet18.tv_in1k", "train_cfg.max_epochs": 7}
_model = "pyramid_lstm_resnet50_tuned_cub"
_plain = {
    "model.neck.shortcut": False,
    "model.head.shortcut": False,
    "model.anchor_sides": (64, 128, 256),
    "model.nms_iou": 0.05,
}

rows = {
    "Fine-tuning": dict(config="finetune_resnet50_tuned_cub"),
    "Pyramid": dict(config=_model, options=_plain),
    "Tuned": dict(config=_model),
}
