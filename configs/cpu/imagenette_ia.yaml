# IA on Imagenette, sized for a laptop: 96 pixels, narrow networks and Muon.
seed_everything: 0
model:
  class_path: IA
  init_args:
    patch_size: 16
    embedding_size: 96
    head: conv
    important_share: 0.42
    contrast: 5
    importance_widths: [16, 16, 16, 32, 32, 32, 32, 32, 32]
    importance_strides: [4, 2, 1, 2, 1, 1, 1, 1, 1]
    component_widths: [24, 32, 64, 128]
    component_strides: [2, 2, 2, 2]
    optimizer: muon
    lr: 0.006
    weight_decay: 0.1
    schedule: cosine
    label_smoothing: 0.1
data:
  class_path: Imagenette
  init_args:
    image_size: 96
    batch_size: 48
    crop_scale: 0.35
    crop_fraction: 0.875
    cache: true
trainer:
  max_epochs: 10
