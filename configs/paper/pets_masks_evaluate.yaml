# Table 1 of "What is Important?" on Oxford Pets, for the ResNet-50 from scratch. Needs a GPU.
# The maps of a PA are those of its IA, which here is IA(16, 128).
seed_everything: 0
earlier_stage:
  data: own # Each config below trains as it does alone, so that its run is reused.
evaluation:
  classifier: paper/pets_baseline.yaml
  explainers:
    - gradcam
    - gradcam++
    - saliency
    - gradshap
    - occlusion
    - ig
    - gbp,absolute=false
    - rise
    - B-cos: paper/pets_bcos.yaml,explanation=alpha
    - IA: paper/pets_baseline.yaml
  metrics:
    - segmentation_difference,patch_size=16
    - macro_iou,patch_size=16
    - segmentation_difference,patch_size=16,negatives=abs
    - macro_iou,patch_size=16,negatives=abs
  only_with_masks: true
  keep_maps: false
data:
  class_path: Pets
  init_args:
    image_size: 224
    crop_fraction: 1.0 # The whole central square, whatever the classifier's own crop.
    num_workers: 8
