# VAR's localisation table on COCO for ViT-B/16, at 160 pixels with short paths. VAR contrasts
# an image's objects, so its rows score only the images that have two or more.
seed_everything: 0
evaluation:
  classifier: vit_base_patch16_224.augreg2_in21k_ft_in1k
  explainers:
    - biattn,steps=4
    - var,rescale=false:biattn,steps=4
    - var,preset=paper:biattn,steps=4
    - tattn,steps=4
    - var,rescale=false:tattn,steps=4
    - var,preset=paper:tattn,steps=4
    - inflow
    - var,rescale=false:inflow
    - var,preset=paper:inflow
    - tlrp
    - var,rescale=false:tlrp
    - var,preset=paper:tlrp
    - gradrollout
    - var,rescale=false:gradrollout
    - var,preset=paper:gradrollout
    - attngrad
    - var,rescale=false:attngrad
    - var,preset=paper:attngrad
    - attngradcam,pooled=true
    - var,rescale=false:attngradcam,pooled=true
    - var,preset=paper:attngradcam,pooled=true
  metrics:
    - region_attribution
    - region_iou
    - region_f1
    - pointing_game
  images: 50
data:
  class_path: COCO
  init_args:
    image_size: 160
