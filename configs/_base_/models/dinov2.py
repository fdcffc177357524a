# DAKB's pooling, over patches weighted by the class token's attention. See docs/direct_fit.md.
model = dict(
    type="FineGrainedClassifier",
    backbone=dict(
        type="TimmFeatures",
        model_name="vit_base_patch14_reg4_dinov2.lvd142m",
        pretrained=True,
        class_token=True,
        class_attention=True,
        int8=True,
    ),
    neck=dict(type="AttentionWeighting"),
    head=dict(
        type="KernelBilinearHead",
        normalize="global",
        reduced_channels=256,
        fit_reduction=False,
    ),
)
