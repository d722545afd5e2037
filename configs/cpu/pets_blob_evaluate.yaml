# IA against a blob that ignores the image. The blob's size and edge were tuned on the masks of the
# training and validation images, as IA's important_share and contrast were.
seed_everything: 0
earlier_stage:
  data: own # Each config below trains as it does alone, so that its run is reused.
evaluation:
  classifier: cpu/pets_ia.yaml
  explainers:
    - IA: cpu/pets_ia.yaml
    - IA without a share: cpu/pets_ia_no_share.yaml
    - Tuned blob: centre,sigma=0.26,sharpness=4
  metrics:
    - segmentation_difference,patch_size=16
    - macro_iou,patch_size=16
    - region_average_precision,grid=7
  only_with_masks: true
data:
  class_path: Pets
  init_args:
    image_size: 112
    crop_fraction: 1.0 # The whole central square, whatever the classifier's own crop.
