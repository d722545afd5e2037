# AHA for ViT-B/16 on ImageNet, with the settings of its authors' code. Needs a GPU.
# DINOv3's weights are gated. Without access, set --model.backbone facebook/dinov2-small.
seed_everything: 0
model:
  class_path: AHA
  init_args:
    classifier: vit_base_patch16_224.orig_in21k_ft_in1k
    backbone: vit_large_patch16_dinov3.lvd1689m
    width: 128
    evidence_stages: 0
    class_embedding: true
    score_scale: 1.0
    target: both
    grid_sizes: [7, 28]
    points: 16
    stratified: false
    warm_start: false
    chunk_size: 64
    lr: 0.0003
data:
  class_path: ImageNet
  init_args:
    image_size: 224
    batch_size: 32
    resize: squash
    num_workers: 8
trainer:
  max_epochs: 1
  precision: bf16-mixed
  gradient_clip_val: 1.0
