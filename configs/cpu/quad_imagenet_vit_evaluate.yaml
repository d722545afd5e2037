# VAR's localisation table on 150 grids of ImageNet, beside the paper's own formula.
seed_everything: 0
evaluation:
  classifier: google/vit-base-patch16-224
  explainers:
    - biattn
    - var:biattn
    - var,preset=paper:biattn
    - tattn
    - var:tattn
    - var,preset=paper:tattn
    - inflow
    - var:inflow
    - var,preset=paper:inflow
    - tlrp
    - var:tlrp
    - var,preset=paper:tlrp
  metrics: [region_attribution, region_iou, region_f1, pointing_game]
  grid: {side: 2, count: 150}
data:
  class_path: ImageNet
  init_args:
    image_size: 112
    resize: squash
