# VAR's localisation table on 150 grids of ImageNet, beside the paper's own formula.
seed_everything: 0
evaluation:
  classifier: vit_base_patch16_224.augreg2_in21k_ft_in1k
  explainers:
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
  metrics: [region_attribution, region_iou, region_f1, pointing_game]
  grid: {side: 2, count: 150}
data:
  class_path: ImageNet
  init_args:
    image_size: 112
    resize: squash
