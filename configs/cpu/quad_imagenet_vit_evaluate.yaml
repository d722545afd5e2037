# VAR's localisation table on 150 grids of ImageNet, beside the paper's own formula.
# The path of Bi-attn and T-attn has 6 steps in place of 20, which halves the time.
seed_everything: 0
evaluation:
  classifier: google/vit-base-patch16-224
  explainers:
    - biattn,steps=6
    - var,rescale=false:biattn,steps=6
    - var,preset=paper:biattn,steps=6
    - tattn,steps=6
    - var,rescale=false:tattn,steps=6
    - var,preset=paper:tattn,steps=6
    - inflow
    - var,rescale=false:inflow
    - var,preset=paper:inflow
    - tlrp
    - var,rescale=false:tlrp
    - var,preset=paper:tlrp
  metrics: [region_attribution, region_iou, region_f1, pointing_game]
  grid: {side: 2, count: 150}
data:
  class_path: ImageNet
  init_args:
    image_size: 112
    resize: squash
