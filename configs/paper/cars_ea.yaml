# EA(16, 32) on Stanford Cars, as in Table 2 of "What is Important?". Needs a GPU.
seed_everything: 0
earlier_stage:
  model.patch_size: 16
  model.embedding_size: 32
model:
  class_path: EA
  init_args:
    importance: paper/cars_ia.yaml
    context: cnn
    optimizer: adamw
    lr: 0.001
    weight_decay: 0.01
    schedule: constant
data:
  class_path: Cars
  init_args:
    image_size: 224
    batch_size: 128
    crop_scale: 0.08
    flip: true
    num_workers: 8
trainer:
  max_epochs: 100
