# IA(56, 64) on Imagenette, as in Table 2 of "What is Important?". Needs a GPU.
seed_everything: 0
model:
  class_path: IA
  init_args:
    patch_size: 56
    embedding_size: 64
    head: pooled
    optimizer: adamw
    lr: 0.001
    weight_decay: 0.01
    schedule: constant
data:
  class_path: Imagenette
  init_args:
    image_size: 224
    batch_size: 128
    crop_scale: 0.08
    flip: true
    num_workers: 8
trainer:
  max_epochs: 100
