# VAR's insertion table for ViT-B/16, sized for a laptop: 112 pixels and short paths.
seed_everything: 0
evaluation:
  classifier: google/vit-base-patch16-224
  explainers:
    - biattn,steps=4
    - var,rescale=false:biattn,steps=4
    - tattn,steps=4
    - var,rescale=false:tattn,steps=4
    - inflow
    - var,rescale=false:inflow
    - tlrp
    - var,rescale=false:tlrp
    - gradrollout
    - var,rescale=false:gradrollout
    - attngrad
    - var,rescale=false:attngrad
  metrics:
    - aic
  images: 8
data:
  class_path: ImageNet
  init_args:
    image_size: 112
    crop_fraction: 0.875
