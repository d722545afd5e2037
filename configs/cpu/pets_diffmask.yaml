# DiffMask for DINOv2-small on Oxford Pets, sized for a laptop. With only 300 steps, all of them
# train the last mask, at a high rate that decays. It ends a little above its margin, and says so.
seed_everything: 0
model:
  class_path: DiffMask
  init_args:
    classifier: cpu/pets_vit.yaml
    margin: 0.15
    initial_masked: 0.3
    draw: none
    multiplier: 1
    lr: 0.0015
    baseline_lr: 0.002
    multiplier_lr: 0.005
    warmup_steps: 20
    schedule: cosine
data:
  class_path: Pets
  init_args:
    image_size: 112
    batch_size: 16
    crop_scale: 0.6
trainer:
  max_epochs: 3
  gradient_clip_val: 1
  limit_train_batches: 100
  limit_val_batches: 10
evaluation:
  explainers: [rollout, gradcam]
  metrics:
    - negative_perturbation,reading=kl
  images: 100
