# A baseline: a linear classifier on SigLIP's pooled vector, fitted as the default is.
_base_ = "probe_dinov2_own.py"

model = dict(backbone=dict(model_name="hf-hub:google/siglip-base-patch16-224"))
