# Each paper's main claims, with our recipes. It is sized, by estimate, for under 15 minutes on one
# H100, with two datasets of some 600 training images each.
_bcnn = "bcnn_vgg16_tuned_cub"
_dakb = "dakb_vgg16_tuned_cub"

rows = {
    "B-CNN": dict(config=_bcnn),
    "iSQRT-COV": dict(config=_bcnn, options={"model.head.method": "isqrt"}),
    "Kernel alone": dict(config=_dakb, options={"model.neck": None}),
    "DAKB, channel": dict(config=_dakb, options={"model.head.normalize": "channel"}),
    "DAKB, global": dict(config=_dakb, against="Kernel alone"),
    "Fine-tuning": dict(config="finetune_resnet50_tuned_cub"),
    "Pyramid": dict(config="pyramid_lstm_resnet50_tuned_cub", against="Fine-tuning"),
}
