# A ViT for DiffMask to explain on a laptop: ViT-Ti, briefly fine-tuned on ten classes, as the
# paper's ViT is on CIFAR-10. It sees 10×10 patches.
seed_everything: 0
model:
  class_path: Classification
  init_args:
    architecture: vit_tiny_patch16_224.augreg_in21k_ft_in1k
    pretrained: true
    lr: 0.0001
    schedule: cosine
data:
  class_path: Imagenette
  init_args:
    image_size: 160
    batch_size: 16
    crop_scale: 0.6
    crop_fraction: 1.0
trainer:
  max_epochs: 1
  limit_train_batches: 150
