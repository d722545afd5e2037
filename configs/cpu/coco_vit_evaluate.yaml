# VAR's localisation table on COCO for ViT-B/16, at 160 pixels with short paths. VAR contrasts
# an image's objects, so its rows score only the images that have two or more.
seed_everything: 0
evaluation:
  classifier: google/vit-base-patch16-224
  explainers:
    - biattn,steps=4
    - var:biattn,steps=4
    - var,preset=paper:biattn,steps=4
    - tattn,steps=4
    - var:tattn,steps=4
    - var,preset=paper:tattn,steps=4
    - inflow
    - var:inflow
    - var,preset=paper:inflow
    - tlrp
    - var:tlrp
    - var,preset=paper:tlrp
    - gradrollout
    - var:gradrollout
    - var,preset=paper:gradrollout
    - attngrad
    - var:attngrad
    - var,preset=paper:attngrad
    - attngradcam
    - var:attngradcam
    - var,preset=paper:attngradcam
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
