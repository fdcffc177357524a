_base_ = [
    "_base_/models/dakb.py",
    "_base_/datasets/cars.py",
    "_base_/schedules/two_stage.py",
    "_base_/runtime.py",
]

model = dict(head=dict(num_classes=196))
