# The rows of VAR's localisation table that cpu/quad_imagenet_vit_evaluate.yaml leaves out,
# on the first 16 of its grids.
seed_everything: 0
evaluation:
  classifier: google/vit-base-patch16-224
  explainers:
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
  grid: {side: 2, count: 16}
data:
  class_path: ImageNet
  init_args:
    image_size: 112
    resize: squash
