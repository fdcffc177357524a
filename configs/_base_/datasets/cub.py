_base_ = "centre_crop_448.py"

train_dataloader = dict(dataset=dict(type="CUB200", data_root="data/CUB_200_2011"))
val_dataloader = dict(dataset=dict(type="CUB200", data_root="data/CUB_200_2011"))
test_dataloader = dict(dataset=dict(type="CUB200", data_root="data/CUB_200_2011"))
