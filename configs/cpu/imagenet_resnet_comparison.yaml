# The README's table for a CNN: the default metrics, and the gain over swapped maps.
seed_everything: 0
evaluation:
  classifier: resnet18.a1_in1k
  explainers:
    - fusedcam
    - gradcam
    - var:gradcam
    - gradcam++
    - layercam
    - finercam
    - guidedgradcam
    - lrp
    - gbp
    - saliency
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
