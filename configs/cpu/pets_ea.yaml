# EA on Oxford Pets, sized for a laptop. Trains cpu/pets_ia.yaml first, or reuses its run.
seed_everything: 0
earlier_stage:
  data.crop_fraction: 1.0 # IA's maps are scored on whole images.
model:
  class_path: EA
  init_args:
    importance: cpu/pets_ia.yaml
    context_widths: [96, 128, 192]
    context_strides: [1, 2, 2]
    dropout: 0.2
    optimizer: muon
    lr: 0.005
    weight_decay: 0.2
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
