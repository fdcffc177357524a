# The strongest baseline: a linear classifier on both backbones' pooled vectors, with no zero-shot
# prior.
_base_ = "dakb_best_own.py"

model = dict(
    branches={name: dict(neck=dict(type="ClassToken"), head=None) for name in ("dinov2", "siglip")}
)
train_cfg = dict(use_names=False)
