# Every family of methods on one ViT and one set of Oxford Pets images, by faithfulness,
# localisation and cost. AHA is trained and refined on the first three metrics. It never sees the
# next four, which blacken pixels, and of which negative KL is nearest to what DiffMask is trained on.
seed_everything: 0
earlier_stage:
  data: own # Each config below trains as it does alone, so that its run is reused.
evaluation:
  classifier: cpu/pets_vit.yaml
  explainers:
    - DiffMask: cpu/pets_diffmask.yaml
    - AHA: cpu/pets_aha.yaml
    - AHA refined: cpu/pets_aha.yaml,refine_steps=10
    - IA: cpu/pets_ia.yaml
    - inflow
    - var,rescale=false:inflow
    - gradrollout
    - var,rescale=false:gradrollout
    - gradcam
    - rollout
    - tlrp
    - libra
    - tis,masks=128,centred=false
  metrics:
    - deletion,points=11
    - insertion,points=11
    - insertion_minus_deletion,points=11
    - positive_perturbation,reading=kl
    - negative_perturbation,reading=kl
    - positive_perturbation,reading=accuracy
    - negative_perturbation,reading=accuracy
    - region_attribution
    - pointing_game
    - region_iou,threshold=mean
    - seconds
    - passes
  only_with_masks: true
  images: 24
data:
  class_path: Pets
  init_args:
    image_size: 112
    crop_fraction: 1.0 # The whole central square, whatever the classifier's own crop.
