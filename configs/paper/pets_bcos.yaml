# A B-cos ResNet-50 from scratch on Oxford Pets, for Table 1 of "What is Important?". Needs a GPU.
# The data and epochs are those of that paper's PA, and the optimiser is the B-cos makers'.
seed_everything: 0
model:
  class_path: BCos
  init_args:
    block: bottleneck
    depths: [3, 4, 6, 3]
    widths: [64, 128, 256, 512]
    exponent: 2
    optimizer: adamw
    lr: 0.001
    weight_decay: 0
    schedule: cosine
data:
  class_path: Pets
  init_args:
    image_size: 224
    batch_size: 128
    crop_scale: 0.08
    flip: true
    num_workers: 8
trainer:
  max_epochs: 100
