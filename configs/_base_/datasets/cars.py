_base_ = "centre_crop_448.py"

train_dataloader = dict(dataset=dict(type="Cars196", data_root="data/stanford_cars"))
val_dataloader = dict(dataset=dict(type="Cars196", data_root="data/stanford_cars"))
test_dataloader = dict(dataset=dict(type="Cars196", data_root="data/stanford_cars"))
