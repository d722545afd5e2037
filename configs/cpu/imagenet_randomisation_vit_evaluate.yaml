# VAR's randomisation check for ViT-B/16, sized for a laptop: 112 pixels and short paths.
# The four columns share their maps. The last shows a map that changes only in sign.
seed_everything: 0
evaluation:
  classifier: google/vit-base-patch16-224
  explainers:
    - biattn,steps=2
    - var,rescale=false:biattn,steps=2
    - tattn,steps=2
    - var,rescale=false:tattn,steps=2
    - inflow
    - var,rescale=false:inflow
    - tlrp
    - var,rescale=false:tlrp
    - gradrollout
    - var,rescale=false:gradrollout
    - attngrad
    - var,rescale=false:attngrad
    - attngradcam,pooled=true
    - var,rescale=false:attngradcam,pooled=true
  metrics:
    - randomisation
    - randomisation,similarity=pearson
    - randomisation,similarity=cosine
    - randomisation,negatives=abs
  images: 2
data:
  class_path: ImageNet
  init_args:
    image_size: 112
    crop_fraction: 0.875
