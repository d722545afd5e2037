# VAR's localisation table on Quad-ImageNet: each of a grid's four classes, with and without VAR.
seed_everything: 0
evaluation:
  classifier: google/vit-base-patch16-224
  explainers:
    - biattn
    - var:biattn
    - tattn
    - var:tattn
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
  metrics: [region_attribution, region_iou, region_precision, region_recall, region_f1]
  grid: {side: 2}
  keep_maps: false
data:
  class_path: ImageNet
  init_args:
    image_size: 112
    resize: squash
    num_workers: 4
