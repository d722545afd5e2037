# Training-free methods on the built-in data, for the small ResNet of classifier.yaml. Offline.
seed_everything: 0
evaluation:
  classifier: classifier.yaml
  explainers:
    - gradcam
    - var:gradcam
    - ixg
    - var:ixg
    - ig,steps=16
  metrics:
    - region_attribution
    - pointing_game
    - deletion
    - insertion
    - insertion_minus_deletion
    - passes
  images: 64
data:
  class_path: Synthetic
  init_args:
    batch_size: 32
