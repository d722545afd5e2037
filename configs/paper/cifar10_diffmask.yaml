# DiffMask on CIFAR-10, as in section 3.1 of "Vision DiffMask". What the paper leaves open follows
# the authors' code. Needs a GPU. The paper reports that some seeds diverge with these settings.
seed_everything: 0
model:
  class_path: DiffMask
  init_args:
    classifier: paper/cifar10_vit.yaml
    margin: 0.1
    initial_masked: null
    scale: 15
    offset: 8
    standardize: false
    penalty: log
    draw: batch
    multiplier: 20
    lr: 0.00002
    baseline_lr: 0.001
    multiplier_lr: 0.3
    warmup_steps: 1200
    patience: null
data:
  class_path: CIFAR10
  init_args:
    image_size: 224
    batch_size: 16
    crop_scale: 1.0
    flip: false
    num_workers: 6
trainer:
  max_epochs: 25
