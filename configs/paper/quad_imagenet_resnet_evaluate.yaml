# VAR's localisation table on Quad-ImageNet: each of a grid's four classes, with and without VAR.
seed_everything: 0
evaluation:
  classifier: resnet50.tv_in1k
  explainers:
    - gradcam
    - var,rescale=false:gradcam
    - gbp,absolute=false
    - var,rescale=false:gbp,absolute=false
    - guidedgradcam,absolute=false
    - var,rescale=false:guidedgradcam,absolute=false
    - ixg
    - var,rescale=false:ixg
    - ig,steps=128,quadrature=even
    - var,rescale=false:ig,steps=128,quadrature=even
    - lrp
    - var,rescale=false:lrp
  metrics: [region_attribution, region_iou, region_precision, region_recall, region_f1]
  grid: {side: 2}
  keep_maps: false
data:
  class_path: ImageNet
  init_args:
    image_size: 112
    resize: squash
    num_workers: 4
