# PA on Oxford Pets with a narrow ResNet from scratch, sized for a laptop.
# With another architecture, also pass --model.architecture_options null.
seed_everything: 0
earlier_stage:
  data.crop_fraction: 1.0 # IA's maps are scored on whole images.
model:
  class_path: PA
  init_args:
    importance: cpu/pets_ia.yaml
    masked_share: 0.35 # On validation, 0.33 to 0.58 were equally good.
    architecture: resnet10t
    architecture_options: {stem_type: deep, stem_width: 8, channels: [32, 64, 96, 128]}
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
    crop_fraction: 0.8 # The scale of an average training crop.
    cache: true
trainer:
  max_epochs: 85
