_base_ = [
    "_base_/models/dakb.py",
    "_base_/datasets/cub.py",
    "_base_/schedules/two_stage.py",
    "_base_/runtime.py",
]

model = dict(head=dict(num_classes=200))
