# A short tour, offline, on half of the built-in data. fit trains IA and then EA. evaluate also
# trains a small ResNet, and compares methods that explain it with EA's own maps.
seed_everything: 0
model:
  class_path: EA
  init_args:
    importance: ia.yaml
    context_widths: [32, 48, 48]
    context_strides: [1, 2, 1]
    optimizer: muon
    lr: 0.005
    schedule: cosine
data:
  class_path: Synthetic
  init_args:
    train_size: 2048
    test_size: 256
    batch_size: 32
evaluation:
  classifier: classifier.yaml
  explainers: [gradcam, "var:gradcam", ixg, "var:ixg", "ig,steps=16"]
  metrics:
    - region_attribution
    - pointing_game
    - deletion
    - insertion
    - insertion_minus_deletion
    - passes
  images: 64
trainer:
  max_epochs: 3
