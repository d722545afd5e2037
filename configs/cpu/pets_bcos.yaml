# A narrow B-cos ResNet-10 on Oxford Pets, from scratch, sized for a laptop.
# Its widths and data are those of pets_pa.yaml.
seed_everything: 0
model:
  class_path: BCos
  init_args:
    depths: [1, 1, 1, 1]
    widths: [32, 64, 96, 128]
    stem_width: 16
    stem_size: 5
    alpha_window: 7 # The makers' 15 is for 224 px.
    optimizer: muon
    lr: 0.012
    weight_decay: 0.1
    schedule: cosine
data:
  class_path: Pets
  init_args:
    image_size: 112
    batch_size: 48
    crop_scale: 0.35
    crop_fraction: 0.8 # The scale of an average training crop.
    cache: true
trainer:
  max_epochs: 20
