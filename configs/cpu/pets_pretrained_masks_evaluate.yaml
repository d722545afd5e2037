# Table 1 of "What is Important?" for a pretrained ResNet, sized for a laptop. The paper does
# not say how it reads negative values, so each metric has a column for each reading.
seed_everything: 0
earlier_stage:
  data: own # Each config below trains as it does alone, so that its run is reused.
evaluation:
  classifier: cpu/pets_pretrained_baseline.yaml
  explainers:
    - gradcam
    - gradcam++
    - saliency
    - gradshap,samples=16
    - occlusion,window=16,stride=16
    - ig,steps=16
    - gbp,absolute=false
    - rise,masks=200
    - B-cos: cpu/pets_bcos.yaml,explanation=alpha
    - IA: cpu/pets_ia.yaml
    - IA without a share: cpu/pets_ia_no_share.yaml
  metrics:
    - segmentation_difference,patch_size=16
    - macro_iou,patch_size=16
    - segmentation_difference,patch_size=16,negatives=abs
    - macro_iou,patch_size=16,negatives=abs
    - region_average_precision,grid=7
    - region_average_precision,grid=7,negatives=clip
    - region_average_precision,grid=7,negatives=abs
  only_with_masks: true
data:
  class_path: Pets
  init_args:
    image_size: 112
    crop_fraction: 1.0 # The whole central square, whatever the classifier's own crop.
