# VAR's localisation table on Quad-ImageNet: each of a grid's four classes, with and without VAR.
seed_everything: 0
evaluation:
  classifier: vit_base_patch16_224.augreg2_in21k_ft_in1k
  explainers:
    - biattn
    - var,rescale=false:biattn
    - tattn
    - var,rescale=false:tattn
    - inflow
    - var,rescale=false:inflow
    - tlrp
    - var,rescale=false:tlrp
    - gradrollout
    - var,rescale=false:gradrollout
    - attngrad
    - var,rescale=false:attngrad
    - attngradcam
    - var,rescale=false:attngradcam
  metrics: [region_attribution, region_iou, region_precision, region_recall, region_f1]
  grid: {side: 2}
  keep_maps: false
data:
  class_path: ImageNet
  init_args:
    image_size: 112
    resize: squash
    num_workers: 4
