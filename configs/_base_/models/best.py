# DAKB's pooling on two backbones, each weighted by its own attention. See docs/direct_fit.md.
_backbones = dict(
    dinov2="vit_base_patch14_reg4_dinov2.lvd142m", siglip="hf-hub:google/siglip-base-patch16-224"
)
model = dict(
    type="JoinedClassifier",
    branches={
        name: dict(
            backbone=dict(
                type="TimmFeatures",
                model_name=model_name,
                pretrained=True,
                class_token=True,
                class_attention=True,
                int8=True,
            ),
            neck=dict(type="AttentionWeighting"),
            head=dict(
                type="KernelBilinearHead",
                normalize="global",
                reduced_channels=128,
                fit_reduction=False,
            ),
        )
        for name, model_name in _backbones.items()
    },
    head=dict(),
)
del _backbones
