custom_imports = dict(imports=["dakb_mm"])
runner_type = "mmpretrain.FineGrainedRunner"
default_scope = "mmpretrain"

default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50),
    param_scheduler=dict(type="ParamSchedulerHook"),
    checkpoint=dict(type="SafeCheckpointHook", interval=1, max_keep_ckpts=2),
    checkpoint_match=dict(type="CheckpointMatchHook"),
    classifier_check=dict(type="ClassifierCheckHook"),
    data_check=dict(type="DataCheckHook"),
    fit_reduction=dict(type="FitReductionHook"),
    tensor_cores=dict(type="TensorCoreHook"),
    validation_record=dict(type="ValidationRecordHook"),
    visualization=dict(type="VisualizationHook", enable=False),
)
env_cfg = dict(cudnn_benchmark=True, dist_cfg=dict(backend="nccl"))
visualizer = dict(type="UniversalVisualizer", vis_backends=[dict(type="LocalVisBackend")])
randomness = dict(seed=0)
log_level = "INFO"
load_from = None
resume = False
