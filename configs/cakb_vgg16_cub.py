# Channel attention alone. Normalising each channel would cancel its gate.
_base_ = "dakb_vgg16_cub.py"

model = dict(neck=dict(spatial=False), head=dict(normalize="global"))
