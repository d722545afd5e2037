# VAR's localisation table on 150 grids of ImageNet, beside the paper's own formula.
seed_everything: 0
evaluation:
  classifier: resnet50.tv_in1k
  explainers:
    - gradcam
    - var:gradcam
    - var,preset=paper:gradcam
    - gbp,absolute=false
    - var:gbp,absolute=false
    - var,preset=paper:gbp,absolute=false
    - guidedgradcam,absolute=false
    - var:guidedgradcam,absolute=false
    - var,preset=paper:guidedgradcam,absolute=false
    - ixg
    - var:ixg
    - var,preset=paper:ixg
    - lrp
    - var:lrp
    - var,preset=paper:lrp
    - var,rescale=false:lrp
    - lrp,oriented=false
    - var,rescale=false:lrp,oriented=false
  metrics: [region_attribution, region_iou, region_f1, pointing_game]
  grid: {side: 2, count: 150}
data:
  class_path: ImageNet
  init_args:
    image_size: 112
    resize: squash
