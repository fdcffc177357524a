# The same small search over the optimiser and its learning rate for DAKB and for plain
# fine-tuning, at a scale for a CPU. Run it with --holdout.
image_size = 160
options = {"train_cfg.max_epochs": 7}
_adamw = dict(type="AdamW", weight_decay=0.05)
_sgd = dict(type="SGD", momentum=0.9, weight_decay=5e-4)
# The optimiser, the backbone's learning rate, the new layers' lr_mult, and that of a standardised
# classifier.
_trials = [(_sgd, 2e-3, 5, 0.2), (_adamw, 2e-5, 15, 1), (_adamw, 1e-4, 3, 1), (_adamw, 3e-4, 3, 1)]
# The config, and its new layers. Plain fine-tuning has no standardised classifier.
_models = {
    "Fine-tuning": ("finetune_resnet50_tuned_cub", "head.fc"),
    "DAKB": ("dakb_resnet50_tuned_cub", "neck"),
}

rows = {
    f"{name}, {optimizer['type']} {lr:g}": dict(
        config=config,
        options={
            "optim_wrapper": dict(
                _delete_=True,
                optimizer=dict(optimizer, lr=lr),
                paramwise_cfg=dict(
                    custom_keys={
                        "head.fc": dict(lr_mult=fc_lr_mult),
                        new_layers: dict(lr_mult=lr_mult),
                    }
                ),
            )
        },
    )
    for name, (config, new_layers) in _models.items()
    for optimizer, lr, lr_mult, fc_lr_mult in _trials
}
