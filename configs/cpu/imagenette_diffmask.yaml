# DiffMask for ViT-Ti on Imagenette, sized for a laptop.
seed_everything: 0
earlier_stage:
  seed_everything: 0 # Every seed explains the same classifier.
model:
  class_path: DiffMask
  init_args:
    classifier: cpu/imagenette_vit.yaml
    margin: 0.1
    cut: auto
    initial_masked: 0.3
    draw: none
    multiplier: 3
    lr: 0.001 # At 0.003 the gates saturate, and the map no longer ranks the patches that it keeps.
    baseline_lr: 0.005
    multiplier_lr: 0.03
    warmup_steps: 30
    schedule: cosine
data:
  class_path: Imagenette
  init_args:
    image_size: 160
    batch_size: 16
    crop_scale: 0.6
    crop_fraction: 1.0
trainer:
  max_epochs: 2
  check_val_every_n_epoch: 2
  gradient_clip_val: 1
  num_sanity_val_steps: 0
# For 'evaluate': the paper's Table 1. Every map is ranked by whole patches, so that none gains
# from the way in which it is enlarged.
evaluation:
  explainers: [rollout, gradcam, tlrp]
  metrics:
    - negative_perturbation,protocol=diffmask,reading=kl,grid=10
  images: 600
