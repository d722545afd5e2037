# AHA on the built-in data. Trains classifier.yaml first, unless a finished run of it is found.
seed_everything: 0
model:
  class_path: AHA
  init_args:
    classifier: classifier.yaml
    width: 16
    grid_sizes: [7, 16]
    points: 1
    noise: 0.0
    lr: 0.005
    metric_points: 11
data:
  class_path: Synthetic
  init_args:
    batch_size: 32
trainer:
  max_epochs: 2
  limit_train_batches: 48
  limit_val_batches: 2
  limit_test_batches: 2
  num_sanity_val_steps: 0
  gradient_clip_val: 1.0
evaluation:
  explainers: [gradcam]
  metrics:
    - insertion_minus_deletion
    - region_iou,threshold=mean,blur=false
    - passes
  images: 64
