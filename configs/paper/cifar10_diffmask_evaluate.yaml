# Table 1 and Figures 5 and 6 of "Vision DiffMask". Needs a GPU. The paper names KL and accuracy,
# and its code reads nll and probability. All four readings share their passes.
seed_everything: 0
earlier_stage:
  data: own # Each config below trains as it does alone, so that its run is reused.
evaluation:
  classifier: paper/cifar10_vit.yaml
  explainers:
    - DiffMask: paper/cifar10_diffmask.yaml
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
  keep_maps: false
data:
  class_path: CIFAR10
  init_args:
    image_size: 224
    crop_fraction: 1.0 # The whole central square, whatever the classifier's own crop.
    num_workers: 6
