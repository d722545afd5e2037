# VAR's insertion table for ResNet-50, sized for a laptop: 160 pixels and short paths.
seed_everything: 0
evaluation:
  classifier: resnet50.a1_in1k
  explainers:
    - gradcam
    - var:gradcam
    - gbp
    - var:gbp
    - guidedgradcam
    - var:guidedgradcam
    - ixg
    - var:ixg
    - ig,steps=8
    - var:ig,steps=8
    - lrp
    - var:lrp
  metrics:
    - aic
  images: 16
data:
  class_path: ImageNet
  init_args:
    image_size: 160
    crop_fraction: 0.875
