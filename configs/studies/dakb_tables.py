# The DAKB paper's tables. Of its figures only 86.9 is printed in our copy: the others follow from
# printed differences.
_channel = {"model.head.normalize": "channel"}
_global = {"model.head.normalize": "global"}

rows = {
    "B-CNN": dict(config="bcnn_vgg16_cub", paper=dict(cub=84.5)),
    "Average pooling": dict(config="avgpool_vgg16_cub"),
    "Tensor Sketch": dict(config="cbp_vgg16_cub"),
    "Random Maclaurin": dict(
        config="cbp_vgg16_cub", options={"model.head.sketch": "random_maclaurin"}
    ),
    "Kernel pooling": dict(config="kp_vgg16_cub"),
    "Improved B-CNN": dict(config="ibcnn_vgg16_cub"),
    "iSQRT-COV": dict(config="isqrt_vgg16_cub"),
    "Kernel alone, channel": dict(config="kbcnn_vgg16_cub", options=_channel),
    "SAKB, channel": dict(config="sakb_vgg16_cub", options=_channel, paper=dict(cub=86.8)),
    "CAKB, channel": dict(config="cakb_vgg16_cub", options=_channel, paper=dict(cub=86.9)),
    "DAKB, channel": dict(config="dakb_vgg16_cub", options=_channel, paper=dict(cub=87.2)),
    "Kernel alone, global": dict(config="kbcnn_vgg16_cub", options=_global),
    "SAKB, global": dict(config="sakb_vgg16_cub", options=_global),
    "CAKB, global": dict(config="cakb_vgg16_cub", options=_global),
    "DAKB, global": dict(config="dakb_vgg16_cub", options=_global),
    "SAKB, B-CNN pooling": dict(
        config="bcnn_vgg16_cub",
        options={"model.neck": dict(_delete_=True, type="DualAttention", channel=False)},
        paper=dict(cub=85.1),
    ),
    "CAKB, B-CNN pooling": dict(
        config="bcnn_vgg16_cub",
        options={"model.neck": dict(_delete_=True, type="DualAttention", spatial=False)},
        paper=dict(cub=85.4),
    ),
    "DAKB, B-CNN pooling": dict(
        config="bcnn_vgg16_cub",
        options={"model.neck": dict(_delete_=True, type="DualAttention")},
        paper=dict(cub=85.6),
    ),
    # The rows above have r = 2.
    "CAKB, global, r = 4": dict(config="cakb_vgg16_cub", options={"model.neck.reduction": 4}),
    "CAKB, global, r = 8": dict(config="cakb_vgg16_cub", options={"model.neck.reduction": 8}),
    "CAKB, global, r = 16": dict(config="cakb_vgg16_cub", options={"model.neck.reduction": 16}),
}
