# A short tour, offline: IA and then EA, on half of the built-in data.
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
trainer:
  max_epochs: 3
