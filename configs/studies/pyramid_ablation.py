# The pyramid paper's ablation, beside plain fine-tuning. Its last three rows of figures follow from
# differences that it prints.
_model = "pyramid_lstm_resnet50_cub"

rows = {
    "Fine-tuning": dict(config="finetune_resnet50_cub"),
    "FPN": dict(
        config=_model,
        options={"model.neck.bottom_up": False, "model.refine": False, "model.head.lstm": False},
        paper=dict(cub=84.1, cars=86.9, aircraft=85.6),
    ),
    "+ path": dict(
        config=_model,
        options={"model.refine": False, "model.head.lstm": False},
        paper=dict(cub=85.0, cars=88.2, aircraft=86.7),
    ),
    "+ ROI": dict(
        config=_model,
        options={"model.head.lstm": False},
        paper=dict(cub=86.7, cars=90.0, aircraft=89.6),
    ),
    "+ LSTM": dict(
        config=_model,
        options={"model.head.gate": False},
        paper=dict(cub=88.8, cars=93.3, aircraft=92.5),
    ),
    "+ attention gate": dict(config=_model, paper=dict(cub=90.8, cars=95.9, aircraft=95.4)),
}
