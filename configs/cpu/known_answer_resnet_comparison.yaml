# The known answer in the README's table for a CNN.
seed_everything: 0
model:
  class_path: Classification
  init_args:
    architecture: resnet18.a1_in1k
    pretrained: true
    lr: 0.001
    schedule: cosine
data:
  class_path: KnownAnswer
  init_args:
    source:
      class_path: Pets
      init_args:
        image_size: 224
        batch_size: 16
        limit: 1024
evaluation:
  explainers:
    - fusedcam
    - gradcam
    - var:gradcam
    - gradcam++
    - layercam
    - finercam
    - guidedgradcam
    - lrp
    - gbp
    - saliency
    - ixg
    - ig,steps=8
  metrics: [region_attribution, pointing_game, region_average_precision]
  only_with_masks: true
  images: 200
trainer:
  max_epochs: 1
