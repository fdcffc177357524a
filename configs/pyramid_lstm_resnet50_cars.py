_base_ = "pyramid_lstm_resnet50_cub.py"

model = dict(head=dict(num_classes=196))
train_dataloader = dict(dataset=dict(type="Cars196", data_root="data/stanford_cars"))
val_dataloader = dict(dataset=dict(type="Cars196", data_root="data/stanford_cars"))
test_dataloader = dict(dataset=dict(type="Cars196", data_root="data/stanford_cars"))
