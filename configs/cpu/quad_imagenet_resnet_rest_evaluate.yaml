# The slow row that cpu/quad_imagenet_resnet_evaluate.yaml leaves out, on its first 50 grids.
seed_everything: 0
evaluation:
  classifier: resnet50.tv_in1k
  explainers:
    - ig,steps=16
    - var:ig,steps=16
    - var,preset=paper:ig,steps=16
  metrics: [region_attribution, region_iou, region_f1, pointing_game]
  grid: {side: 2, count: 50}
data:
  class_path: ImageNet
  init_args:
    image_size: 112
    resize: squash
