# Table 1 of "Vision DiffMask" on Oxford Pets, under its own protocol. The paper names KL and
# accuracy, and its code reads nll and probability. All four readings share their passes.
seed_everything: 0
earlier_stage:
  data: own # Each config below trains as it does alone, so that its run is reused.
evaluation:
  classifier: cpu/pets_vit.yaml
  explainers:
    - DiffMask: cpu/pets_diffmask.yaml
    - gradcam
    - rollout
    - tlrp
  metrics:
    - positive_perturbation,protocol=diffmask,reading=kl
    - negative_perturbation,protocol=diffmask,reading=kl
    - positive_perturbation,protocol=diffmask,reading=accuracy
    - negative_perturbation,protocol=diffmask,reading=accuracy
    - positive_perturbation,protocol=diffmask,reading=nll
    - negative_perturbation,protocol=diffmask,reading=nll
    - positive_perturbation,protocol=diffmask,reading=probability
    - negative_perturbation,protocol=diffmask,reading=probability
  images: 37
data:
  class_path: Pets
  init_args:
    image_size: 112
    crop_fraction: 1.0 # The whole central square, whatever the classifier's own crop.
