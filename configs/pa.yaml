# PA on the built-in data. Trains ia.yaml first, unless a finished run of it is found.
seed_everything: 0
model:
  class_path: PA
  init_args:
    importance: ia.yaml
    threshold: 0.1
    architecture: test_resnet
    optimizer: muon
    lr: 0.005
    schedule: cosine
data:
  class_path: Synthetic
  init_args:
    batch_size: 32
trainer:
  max_epochs: 4
