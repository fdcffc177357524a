# The default recipe on SigLIP alone, which is faster. It is weaker on species.
_base_ = "dakb_best_own.py"

model = dict(branches=dict(dinov2=None, siglip=dict(head=dict(reduced_channels=256))))
