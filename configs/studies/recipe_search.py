# The recipe on DINOv2 alone, with one change at a time. Run it with --holdout.
_default = "dakb_dinov2_own"

rows = {
    "Class-token probe": dict(config="probe_dinov2_own"),
    "DINOv2": dict(config=_default),
    "No attention weights": dict(config=_default, options={"model.neck": None}),
    "No kernel or power": dict(
        config=_default, options={"model.head.kernel": "linear", "model.head.alpha": 1}
    ),
    "Joined with the class token": dict(config=_default, options={"model.head.first_order": 0.3}),
    "Softer weights": dict(config=_default, options={"model.neck.power": 0.35}),
    "384 channels": dict(config=_default, options={"model.head.reduced_channels": 384}),
    "ViT-S": dict(
        config=_default,
        options={"model.backbone.model_name": "vit_small_patch14_reg4_dinov2.lvd142m"},
    ),
}
