# cpu/pets_ia.yaml without important_share, so that it is not told the usual size of a pet.
seed_everything: 0
model:
  class_path: IA
  init_args:
    patch_size: 16
    embedding_size: 96
    head: conv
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
  class_path: Pets
  init_args:
    image_size: 112
    batch_size: 48
    crop_scale: 0.35
    cache: true
trainer:
  max_epochs: 34
