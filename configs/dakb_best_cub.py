_base_ = "dakb_best_own.py"

model = dict(head=dict(num_classes=200))
_dataset = dict(type="CUB200", data_root="data/CUB_200_2011")
train_dataloader = dict(dataset=_dataset)
# CUB has no validation split. This only monitors the test split: no epoch is selected.
val_dataloader = dict(dataset=dict(split="test", **_dataset))
test_dataloader = dict(dataset=_dataset)
val_evaluator = [dict(type="Accuracy", topk=(1, 5))]
test_evaluator = val_evaluator
del _dataset
