# ViT-B/16 fine-tuned on CIFAR-10: the earlier stage of paper/cifar10_diffmask.yaml. Needs a GPU.
# "Vision DiffMask" gives its accuracy (98.75%) but no recipe. The rate and the decay are those of
# the paper's counting ViT (appendix C).
seed_everything: 0
model:
  class_path: Classification
  init_args:
    architecture: google/vit-base-patch16-224
    pretrained: true
    finetune: full
    lr: 0.00005
    weight_decay: 0.01
    schedule: cosine
data:
  class_path: CIFAR10
  init_args:
    image_size: 224
    batch_size: 16
    crop_scale: 1.0
    flip: false
    num_workers: 6
trainer:
  max_epochs: 3
