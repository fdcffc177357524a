# `make docs` writes this. No weights are published; docs/results.md has the figures.
Collections:
- {Name: DAKB, README: docs/dakb.md}
- {Name: Pyramid LSTM, README: docs/pyramid.md}
- {Name: Baselines, README: docs/comparing.md}
Models:
- Name: avgpool_convnext_cub
  In Collection: Baselines
  Config: configs/avgpool_convnext_cub.py
  Metadata:
    Architecture: [convnext_tiny.fb_in22k, GlobalAveragePooling, LinearClsHead]
    Training Data: CUB-200-2011
- Name: avgpool_dinov2_cub
  In Collection: Baselines
  Config: configs/avgpool_dinov2_cub.py
  Metadata:
    Architecture: [vit_base_patch14_reg4_dinov2.lvd142m, GlobalAveragePooling, LinearClsHead]
    Training Data: CUB-200-2011
- Name: avgpool_resnet50_cub
  In Collection: Baselines
  Config: configs/avgpool_resnet50_cub.py
  Metadata:
    Architecture: [resnet50.tv_in1k, GlobalAveragePooling, LinearClsHead]
    Training Data: CUB-200-2011
- Name: avgpool_vgg16_cub
  In Collection: Baselines
  Config: configs/avgpool_vgg16_cub.py
  Metadata:
    Architecture: [vgg16.tv_in1k, GlobalAveragePooling, LinearClsHead]
    Training Data: CUB-200-2011
- Name: bcnn_resnet50_tuned_cub
  In Collection: Baselines
  Config: configs/bcnn_resnet50_tuned_cub.py
  Metadata:
    Architecture: [resnet50.tv_in1k, BilinearHead]
    Training Data: CUB-200-2011
- Name: bcnn_vgg16_cub
  In Collection: Baselines
  Config: configs/bcnn_vgg16_cub.py
  Metadata:
    Architecture: [vgg16.tv_in1k, BilinearHead]
    Training Data: CUB-200-2011
- Name: bcnn_vgg16_tuned_cub
  In Collection: Baselines
  Config: configs/bcnn_vgg16_tuned_cub.py
  Metadata:
    Architecture: [vgg16.tv_in1k, BilinearHead]
    Training Data: CUB-200-2011
- Name: cakb_vgg16_cub
  In Collection: Baselines
  Config: configs/cakb_vgg16_cub.py
  Metadata:
    Architecture: [vgg16.tv_in1k, DualAttention, KernelBilinearHead]
    Training Data: CUB-200-2011
- Name: cbp_vgg16_cub
  In Collection: Baselines
  Config: configs/cbp_vgg16_cub.py
  Metadata:
    Architecture: [vgg16.tv_in1k, CompactBilinearHead]
    Training Data: CUB-200-2011
- Name: dakb_best_cub
  In Collection: DAKB
  Config: configs/dakb_best_cub.py
  Metadata:
    Architecture: [vit_base_patch14_reg4_dinov2.lvd142m, AttentionWeighting, KernelBilinearHead,
      'hf-hub:google/siglip-base-patch16-224']
    Training Data: CUB-200-2011
- Name: dakb_best_own
  In Collection: DAKB
  Config: configs/dakb_best_own.py
  Metadata:
    Architecture: [vit_base_patch14_reg4_dinov2.lvd142m, AttentionWeighting, KernelBilinearHead,
      'hf-hub:google/siglip-base-patch16-224']
- Name: dakb_convnext_cub
  In Collection: DAKB
  Config: configs/dakb_convnext_cub.py
  Metadata:
    Architecture: [convnext_tiny.fb_in22k, DualAttention, KernelBilinearHead]
    Training Data: CUB-200-2011
- Name: dakb_convnext_own
  In Collection: DAKB
  Config: configs/dakb_convnext_own.py
  Metadata:
    Architecture: [convnext_tiny.fb_in22k, DualAttention, KernelBilinearHead]
- Name: dakb_demo
  In Collection: DAKB
  Config: configs/dakb_demo.py
  Metadata:
    Architecture: [vgg11, DualAttention, KernelBilinearHead]
- Name: dakb_dinov2_own
  In Collection: DAKB
  Config: configs/dakb_dinov2_own.py
  Metadata:
    Architecture: [vit_base_patch14_reg4_dinov2.lvd142m, AttentionWeighting, KernelBilinearHead]
- Name: dakb_fast_own
  In Collection: DAKB
  Config: configs/dakb_fast_own.py
  Metadata:
    Architecture: ['hf-hub:google/siglip-base-patch16-224', AttentionWeighting, KernelBilinearHead]
- Name: dakb_resnet50_aircraft
  In Collection: DAKB
  Config: configs/dakb_resnet50_aircraft.py
  Metadata:
    Architecture: [resnet50.tv_in1k, DualAttention, KernelBilinearHead]
    Training Data: FGVC-Aircraft
- Name: dakb_resnet50_cars
  In Collection: DAKB
  Config: configs/dakb_resnet50_cars.py
  Metadata:
    Architecture: [resnet50.tv_in1k, DualAttention, KernelBilinearHead]
    Training Data: Stanford Cars
- Name: dakb_resnet50_cub
  In Collection: DAKB
  Config: configs/dakb_resnet50_cub.py
  Metadata:
    Architecture: [resnet50.tv_in1k, DualAttention, KernelBilinearHead]
    Training Data: CUB-200-2011
- Name: dakb_resnet50_tuned_cub
  In Collection: DAKB
  Config: configs/dakb_resnet50_tuned_cub.py
  Metadata:
    Architecture: [resnet50.tv_in1k, DualAttention, KernelBilinearHead]
    Training Data: CUB-200-2011
- Name: dakb_swin_cub
  In Collection: DAKB
  Config: configs/dakb_swin_cub.py
  Metadata:
    Architecture: [swin_tiny_patch4_window7_224.ms_in22k, DualAttention, KernelBilinearHead]
    Training Data: CUB-200-2011
- Name: dakb_vgg16_aircraft
  In Collection: DAKB
  Config: configs/dakb_vgg16_aircraft.py
  Metadata:
    Architecture: [vgg16.tv_in1k, DualAttention, KernelBilinearHead]
    Training Data: FGVC-Aircraft
- Name: dakb_vgg16_cars
  In Collection: DAKB
  Config: configs/dakb_vgg16_cars.py
  Metadata:
    Architecture: [vgg16.tv_in1k, DualAttention, KernelBilinearHead]
    Training Data: Stanford Cars
- Name: dakb_vgg16_cub
  In Collection: DAKB
  Config: configs/dakb_vgg16_cub.py
  Metadata:
    Architecture: [vgg16.tv_in1k, DualAttention, KernelBilinearHead]
    Training Data: CUB-200-2011
- Name: dakb_vgg16_tuned_cub
  In Collection: DAKB
  Config: configs/dakb_vgg16_tuned_cub.py
  Metadata:
    Architecture: [vgg16.tv_in1k, DualAttention, KernelBilinearHead]
    Training Data: CUB-200-2011
- Name: dakb_zoom_vgg16_cub
  In Collection: DAKB
  Config: configs/dakb_zoom_vgg16_cub.py
  Metadata:
    Architecture: [vgg16.tv_in1k, DualAttention, KernelBilinearHead]
    Training Data: CUB-200-2011
- Name: finetune_resnet50_cub
  In Collection: Baselines
  Config: configs/finetune_resnet50_cub.py
  Metadata:
    Architecture: [resnet50.tv_in1k, GlobalAveragePooling, LinearClsHead]
    Training Data: CUB-200-2011
- Name: finetune_resnet50_tuned_cub
  In Collection: Baselines
  Config: configs/finetune_resnet50_tuned_cub.py
  Metadata:
    Architecture: [resnet50.tv_in1k, GlobalAveragePooling, LinearClsHead]
    Training Data: CUB-200-2011
- Name: ibcnn_vgg16_cub
  In Collection: Baselines
  Config: configs/ibcnn_vgg16_cub.py
  Metadata:
    Architecture: [vgg16.tv_in1k, BilinearHead]
    Training Data: CUB-200-2011
- Name: isqrt_vgg16_cub
  In Collection: Baselines
  Config: configs/isqrt_vgg16_cub.py
  Metadata:
    Architecture: [vgg16.tv_in1k, BilinearHead]
    Training Data: CUB-200-2011
- Name: kbcnn_vgg16_cub
  In Collection: Baselines
  Config: configs/kbcnn_vgg16_cub.py
  Metadata:
    Architecture: [vgg16.tv_in1k, KernelBilinearHead]
    Training Data: CUB-200-2011
- Name: kp_vgg16_cub
  In Collection: Baselines
  Config: configs/kp_vgg16_cub.py
  Metadata:
    Architecture: [vgg16.tv_in1k, KernelPoolingHead]
    Training Data: CUB-200-2011
- Name: probe_dinov2_own
  In Collection: Baselines
  Config: configs/probe_dinov2_own.py
  Metadata:
    Architecture: [vit_base_patch14_reg4_dinov2.lvd142m, ClassToken, LinearClsHead]
- Name: probe_joined_own
  In Collection: Baselines
  Config: configs/probe_joined_own.py
  Metadata:
    Architecture: [vit_base_patch14_reg4_dinov2.lvd142m, ClassToken, 'hf-hub:google/siglip-base-patch16-224']
- Name: probe_siglip_own
  In Collection: Baselines
  Config: configs/probe_siglip_own.py
  Metadata:
    Architecture: ['hf-hub:google/siglip-base-patch16-224', ClassToken, LinearClsHead]
- Name: pyramid_lstm_resnet50_aircraft
  In Collection: Pyramid LSTM
  Config: configs/pyramid_lstm_resnet50_aircraft.py
  Metadata:
    Architecture: [resnet50.tv_in1k, AttentionPyramid, AttentionLSTMHead]
    Training Data: FGVC-Aircraft
- Name: pyramid_lstm_resnet50_cars
  In Collection: Pyramid LSTM
  Config: configs/pyramid_lstm_resnet50_cars.py
  Metadata:
    Architecture: [resnet50.tv_in1k, AttentionPyramid, AttentionLSTMHead]
    Training Data: Stanford Cars
- Name: pyramid_lstm_resnet50_cub
  In Collection: Pyramid LSTM
  Config: configs/pyramid_lstm_resnet50_cub.py
  Metadata:
    Architecture: [resnet50.tv_in1k, AttentionPyramid, AttentionLSTMHead]
    Training Data: CUB-200-2011
- Name: pyramid_lstm_resnet50_tuned_cub
  In Collection: Pyramid LSTM
  Config: configs/pyramid_lstm_resnet50_tuned_cub.py
  Metadata:
    Architecture: [resnet50.tv_in1k, AttentionPyramid, AttentionLSTMHead]
    Training Data: CUB-200-2011
- Name: sakb_vgg16_cub
  In Collection: Baselines
  Config: configs/sakb_vgg16_cub.py
  Metadata:
    Architecture: [vgg16.tv_in1k, DualAttention, KernelBilinearHead]
    Training Data: CUB-200-2011
