# The README's table for a ViT: the default metrics, and the gain over swapped maps.
seed_everything: 0
evaluation:
  classifier: vit_tiny_patch16_224.augreg_in21k_ft_in1k
  explainers:
    - fusedlibra
    - libra
    - var:libra
    - inflow
    - gradrollout
    - generic
    - tlrp
    - legrad
    - rollout
    - gradcam
    - hirescam
    - ixg
    - ig,steps=8
  metrics:
    - region_attribution
    - insertion
    - insertion_minus_deletion
    - infidelity
    - seconds
    - passes
    - swapped,swaps=1:insertion_minus_deletion,points=6
  images: 200
data:
  class_path: ImageNet
