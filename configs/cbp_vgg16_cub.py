# Compact bilinear pooling (Gao et al. 2016). The other sketch is "random_maclaurin".
_base_ = "bcnn_vgg16_cub.py"

model = dict(head=dict(type="CompactBilinearHead", sketch="tensor_sketch", sketch_size=8192))
