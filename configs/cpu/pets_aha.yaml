# AHA for a ViT on Oxford Pets, sized for a laptop. Trains cpu/pets_vit.yaml first, or reuses its run.
seed_everything: 0
earlier_stage:
  data.batch_size: 16
model:
  class_path: AHA
  init_args:
    classifier: cpu/pets_vit.yaml
    width: 24
    grid_sizes: [7, 16]
    references: [imagenet_mean]
    points: 1
    temperatures: [0.6, 0.2]
    noise: 0.0
    lr: 0.003
    metric_points: 11
data:
  class_path: Pets
  init_args:
    image_size: 112
    batch_size: 4
    crop_scale: 0.6
trainer:
  max_epochs: 6
  limit_train_batches: 45
  check_val_every_n_epoch: 6
  limit_val_batches: 2
  limit_test_batches: 1
  num_sanity_val_steps: 0
  gradient_clip_val: 1.0
evaluation:
  explainers: [rollout, gradcam, tlrp]
  metrics:
    - insertion_minus_deletion,points=11
    - seconds
  images: 64
