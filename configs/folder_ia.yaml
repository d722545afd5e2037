# IA on your own images: give --data.root. It has the networks of cpu/pets_ia.yaml.
seed_everything: 0
model:
  class_path: IA
  init_args:
    patch_size: 16
    embedding_size: 96
    head: conv
    important_share: 0.4 # About how much of an image your objects cover.
    contrast: 5
    importance_widths: [16, 16, 16, 32, 32, 32, 32, 32, 32]
    importance_strides: [4, 2, 1, 2, 1, 1, 1, 1, 1]
    component_widths: [24, 32, 64, 128]
    component_strides: [2, 2, 2, 2]
    optimizer: muon
    lr: 0.006
    weight_decay: 0.1
    schedule: cosine
data:
  class_path: Folder
  init_args:
    image_size: 112
    batch_size: 32
trainer:
  max_epochs: 30
