# VAR's insertion table for ResNet-50, sized for a laptop: 160 pixels and short paths.
seed_everything: 0
evaluation:
  classifier: resnet50.a1_in1k
  explainers:
    - gradcam
    - var,rescale=false:gradcam
    - gbp,absolute=false
    - var,rescale=false:gbp,absolute=false
    - guidedgradcam,absolute=false
    - var,rescale=false:guidedgradcam,absolute=false
    - ixg
    - var,rescale=false:ixg
    - ig,steps=8
    - var,rescale=false:ig,steps=8
    - lrp
    - var,rescale=false:lrp
  metrics:
    - aic
  images: 16
data:
  class_path: ImageNet
  init_args:
    image_size: 160
    crop_fraction: 0.875
