# The baseline of cpu/imagenette_pa.yaml: the same ResNet and recipe, with nothing blanked.
seed_everything: 0
model:
  class_path: PA
  init_args:
    importance: cpu/imagenette_ia.yaml
    threshold: 0.0
    architecture: resnet10t
    architecture_options: {stem_type: deep, stem_width: 8, channels: [32, 64, 96, 128]}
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
