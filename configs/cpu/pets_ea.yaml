# EA on Oxford Pets, sized for a laptop. Trains cpu/pets_ia.yaml first, or reuses its run.
seed_everything: 0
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
    cache: true
trainer:
  max_epochs: 75
