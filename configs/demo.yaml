# The model and the comparison of 'lightning_xai demo'. Offline. A small ResNet learns to name the
# texture of one coloured disc. A logo on most images of one class is its shortcut.
seed_everything: 0
model:
  class_path: Classification
  init_args:
    architecture: test_resnet
    architecture_options: {output_stride: 8} # Its last feature map has 8×8 cells.
    pretrained: false
    finetune: full
    lr: 0.004
    schedule: cosine
data:
  class_path: Planted
  init_args:
    source:
      class_path: Scattered
      init_args:
        batch_size: 32
    marks:
      - {look: logo, classes: [0], share: 0.9, size: 0.25}
evaluation:
  explainers: [fusedcam, gradcam, "var:gradcam", guidedgradcam, ixg]
  metrics: [region_attribution, pointing_game, insertion_minus_deletion, seconds]
  images: 64
trainer:
  max_epochs: 6
