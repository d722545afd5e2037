# A plain classifier on the built-in data. The small ResNet trains offline in about a minute.
seed_everything: 0
model:
  class_path: Classification
  init_args:
    architecture: test_resnet
    pretrained: false
    finetune: full
    lr: 0.002
    schedule: cosine
data:
  class_path: Synthetic
  init_args:
    batch_size: 32
trainer:
  max_epochs: 4
