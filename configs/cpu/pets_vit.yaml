# A ViT to explain on a laptop: DINOv2-small with a linear head trained on Oxford Pets, at 8×8 patches.
seed_everything: 0
model:
  class_path: Classification
  init_args:
    architecture: facebook/dinov2-small
    pretrained: true
    finetune: head
    lr: 0.003
    schedule: cosine
data:
  class_path: Pets
  init_args:
    image_size: 112
    batch_size: 16
    crop_scale: 0.6
trainer:
  max_epochs: 1
