# The effect of fine-tuning on the default recipe. Run it with --holdout.
rows = {
    "Frozen": dict(config="dakb_best_own"),
    "Fine-tuned for 2 epochs": dict(config="dakb_best_own", options={"train_cfg.max_epochs": 3}),
}
