# The default config of `dakb train --data-root DIR`.
_base_ = [
    "_base_/models/best.py",
    "_base_/datasets/whole_photo_224.py",
    "_base_/schedules/direct_fit.py",
    "_base_/runtime.py",
]

# num_classes comes from the data.
model = dict(head=dict(num_classes=None))
