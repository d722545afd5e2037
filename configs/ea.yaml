# EA on the built-in data. Trains ia.yaml first, unless a finished run of it is found.
seed_everything: 0
model:
  class_path: EA
  init_args:
    importance: ia.yaml
    context_widths: [32, 48, 48]
    context_strides: [1, 2, 1]
    optimizer: muon
    lr: 0.005
    schedule: cosine
data:
  class_path: Synthetic
  init_args:
    batch_size: 32
trainer:
  max_epochs: 4
