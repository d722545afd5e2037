# The rows of VAR's localisation table that cpu/quad_imagenet_resnet_evaluate.yaml leaves out,
# on the first 12 of its grids.
seed_everything: 0
evaluation:
  classifier: resnet50.a1_in1k
  explainers:
    - guidedgradcam,absolute=false
    - var,rescale=false:guidedgradcam,absolute=false
    - var,preset=paper:guidedgradcam,absolute=false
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
  grid: {side: 2, count: 12}
data:
  class_path: ImageNet
  init_args:
    image_size: 112
    resize: squash
