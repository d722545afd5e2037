# VAR's randomisation check for ViT-B/16, sized for a laptop: 112 pixels and short paths.
# The four columns share their maps. The last shows a map that changes only in sign.
seed_everything: 0
evaluation:
  classifier: vit_base_patch16_224.augreg2_in21k_ft_in1k
  explainers:
    - biattn,steps=2
    - var:biattn,steps=2
    - tattn,steps=2
    - var:tattn,steps=2
    - inflow
    - var:inflow
    - tlrp
    - var:tlrp
    - gradrollout
    - var:gradrollout
    - attngrad
    - var:attngrad
    - attngradcam
    - var:attngradcam
  metrics:
    - randomisation
    - randomisation,similarity=pearson
    - randomisation,similarity=cosine
    - randomisation,negatives=abs
  images: 34
data:
  class_path: ImageNet
  init_args:
    image_size: 112
    crop_fraction: 0.875
