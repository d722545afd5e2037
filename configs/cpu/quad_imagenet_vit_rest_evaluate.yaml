# The slow rows that cpu/quad_imagenet_vit_evaluate.yaml leaves out, on its first 50 grids.
seed_everything: 0
evaluation:
  classifier: vit_base_patch16_224.augreg2_in21k_ft_in1k
  explainers:
    - biattn,steps=6
    - var:biattn,steps=6
    - var,preset=paper:biattn,steps=6
    - tattn,steps=6
    - var:tattn,steps=6
    - var,preset=paper:tattn,steps=6
  metrics: [region_attribution, region_iou, region_f1, pointing_game]
  grid: {side: 2, count: 50}
data:
  class_path: ImageNet
  init_args:
    image_size: 112
    resize: squash
