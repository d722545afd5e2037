# PA(16, 0) on CUB-200: the plain ResNet-50 of "What is Important?". Needs a GPU.
seed_everything: 0
earlier_stage:
  model.patch_size: 16
  model.embedding_size: 128
model:
  class_path: PA
  init_args:
    importance: paper/cub_ia.yaml
    threshold: 0.0
    variant: original
    architecture: resnet50
    pretrained: false
    optimizer: adamw
    lr: 0.001
    weight_decay: 0.01
    schedule: constant
data:
  class_path: CUB
  init_args:
    image_size: 224
    batch_size: 128
    crop_scale: 0.08
    flip: true
    num_workers: 8
trainer:
  max_epochs: 100
