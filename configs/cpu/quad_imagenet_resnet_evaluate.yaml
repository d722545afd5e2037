# VAR's localisation table on 150 grids of ImageNet, beside the paper's own formula.
seed_everything: 0
evaluation:
  classifier: resnet50.a1_in1k
  explainers:
    - gradcam
    - var,rescale=false:gradcam
    - var,preset=paper:gradcam
    - gbp,absolute=false
    - var,rescale=false:gbp,absolute=false
    - var,preset=paper:gbp,absolute=false
    - ixg
    - var,rescale=false:ixg
    - var,preset=paper:ixg
  metrics: [region_attribution, region_iou, region_f1, pointing_game]
  grid: {side: 2, count: 150}
data:
  class_path: ImageNet
  init_args:
    image_size: 112
    resize: squash
