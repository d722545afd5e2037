# VAR's localisation table on COCO for ResNet-50, at 160 pixels with short paths. VAR contrasts
# an image's objects, so its rows score only the images that have two or more.
seed_everything: 0
evaluation:
  classifier: resnet50.tv_in1k
  explainers:
    - gradcam
    - var,rescale=false:gradcam
    - var,preset=paper:gradcam
    - gbp,absolute=false
    - var,rescale=false:gbp,absolute=false
    - var,preset=paper:gbp,absolute=false
    - guidedgradcam,absolute=false
    - var,rescale=false:guidedgradcam,absolute=false
    - var,preset=paper:guidedgradcam,absolute=false
    - ixg
    - var,rescale=false:ixg
    - var,preset=paper:ixg
    - ig,steps=8
    - var,rescale=false:ig,steps=8
    - var,preset=paper:ig,steps=8
    - lrp
    - var,rescale=false:lrp
    - var,preset=paper:lrp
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
