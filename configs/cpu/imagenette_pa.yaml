# PA on Imagenette with a narrow ResNet from scratch, sized for a laptop.
# With another architecture, also pass --model.architecture_options null.
seed_everything: 0
model:
  class_path: PA
  init_args:
    importance: cpu/imagenette_ia.yaml
    masked_share: 0.35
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
