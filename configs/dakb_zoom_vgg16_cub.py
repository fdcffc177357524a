# DAKB with the pyramid paper's ROI refinement pass. Neither paper has this combination.
_base_ = "dakb_vgg16_cub.py"

model = dict(type="RefinementClassifier")
