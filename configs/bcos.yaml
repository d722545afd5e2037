# A small B-cos ResNet on the built-in data. It trains offline in about a minute.
seed_everything: 0
model:
  class_path: BCos
  init_args:
    depths: [1, 1, 1]
    widths: [16, 32, 64]
    stem_width: 16
    stem_size: 5
    alpha_window: 5
    optimizer: muon
    lr: 0.012
    schedule: cosine
data:
  class_path: Synthetic
  init_args:
    batch_size: 32
trainer:
  max_epochs: 6
