# Channel counts and the input's mean and std follow the backbone.
model = dict(
    type="FineGrainedClassifier",
    backbone=dict(type="TimmFeatures", model_name="vgg16.tv_in1k", pretrained=True),
    neck=dict(type="DualAttention", reduction=2),
    # The paper's plain classifier, to which its stage 1 learning rate of 1.0 applies.
    head=dict(type="KernelBilinearHead", theta=1.0, gamma=-0.01, alpha=0.5, standardize=False),
)
