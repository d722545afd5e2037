# AHA for ViT-Ti, sized for a laptop: it needs only 1,000 ImageNet images.
seed_everything: 0
model:
  class_path: AHA
  init_args:
    classifier: vit_tiny_patch16_224.augreg_in21k_ft_in1k
    evidence: libra
    width: 24
    points: 1
    temperatures: [0.6, 0.2]
    noise: 0.0
    lr: 0.003
    metric_points: 11
data:
  class_path: ImageNet
  init_args:
    batch_size: 4
    crop_scale: 0.3
    limit: 1000
    val_fraction: 0.1
trainer:
  max_epochs: 5
  check_val_every_n_epoch: 5
  limit_val_batches: 6
  limit_test_batches: 25
  num_sanity_val_steps: 0
  gradient_clip_val: 1.0
# For 'evaluate': one pass against the best training-free methods of its cost, on scores that
# AHA is not trained on.
evaluation:
  explainers: [libra, fusedlibra]
  metrics: [road, single_deletion]
  images: 200
