_base_ = "pyramid_lstm_resnet50_cub.py"

model = dict(head=dict(num_classes=100))
train_dataloader = dict(dataset=dict(type="Aircraft100", data_root="data/fgvc-aircraft-2013b"))
val_dataloader = dict(dataset=dict(type="Aircraft100", data_root="data/fgvc-aircraft-2013b"))
test_dataloader = dict(dataset=dict(type="Aircraft100", data_root="data/fgvc-aircraft-2013b"))
_base_.train_dataloader.dataset.pipeline.insert(1, dict(type="CropBottom", pixels=20))
_base_.val_dataloader.dataset.pipeline.insert(1, dict(type="CropBottom", pixels=20))
_base_.test_dataloader.dataset.pipeline.insert(1, dict(type="CropBottom", pixels=20))
val_evaluator = [dict(type="Accuracy", topk=(1, 5)), dict(type="MeanClassAccuracy")]
test_evaluator = val_evaluator
