# The pooling's gain on ResNet-50. Each model uses the best optimiser of its search.
rows = {
    "Fine-tuning": dict(config="finetune_resnet50_tuned_cub"),
    "DAKB": dict(config="dakb_resnet50_tuned_cub"),
}
