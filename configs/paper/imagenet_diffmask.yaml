# DiffMask on ImageNet, as in section 3.1 of "Vision DiffMask". Needs a GPU. It starts from a run of
# paper/cifar10_diffmask.yaml: fit that first, and give --model.start_from if it lies elsewhere.
seed_everything: 0
model:
  class_path: DiffMask
  init_args:
    classifier: google/vit-base-patch16-224
    start_from: runs/diffmask-cifar10-seed0
    margin: 0.1
    initial_masked: null
    scale: 20
    standardize: false
    penalty: log
    draw: batch
    multiplier: 20
    lr: 0.00001
    baseline_lr: 0.005
    multiplier_lr: 0.15
    warmup_steps: 1200
    patience: null
data:
  class_path: ImageNet
  init_args:
    image_size: 224
    batch_size: 16
    crop_scale: 1.0
    flip: false
    resize: squash
    num_workers: 6
trainer:
  max_epochs: 1
