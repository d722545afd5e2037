# AHA for ViT-B/16 on ImageNet, by the metrics that its abstract names. The choice of rivals is ours.
# Needs a GPU, and DINOv3's gated weights.
seed_everything: 0
earlier_stage:
  data: own # Each config below trains as it does alone, so that its run is reused.
evaluation:
  classifier: vit_base_patch16_224.orig_in21k_ft_in1k
  explainers:
    - AHA: paper/imagenet_aha.yaml
    - AHA refined: paper/imagenet_aha.yaml,refine_steps=10
    - gradcam
    - ig
    - rollout
    - tlrp
    - tattn
    - biattn
    - inflow
    - libra
    - tis,centred=false
    - rise,centred=false
  metrics:
    - deletion
    - insertion
    - insertion_minus_deletion
    - positive_perturbation
    - negative_perturbation
    - seconds
    - passes
  keep_maps: false
data:
  class_path: ImageNet
  init_args:
    image_size: 224
    resize: squash
    num_workers: 8
trainer:
  precision: bf16-mixed # For AHA's training, as in its recipe.
