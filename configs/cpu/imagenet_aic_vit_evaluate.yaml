# VAR's insertion table for ViT-B/16, with short paths. Give it ImageNet's own files: images that
# were compressed again distort the axis of information.
seed_everything: 0
evaluation:
  classifier: vit_base_patch16_224.augreg2_in21k_ft_in1k
  explainers:
    - biattn,steps=4
    - var:biattn,steps=4
    - tattn,steps=4
    - var:tattn,steps=4
    - inflow
    - var:inflow
    - tlrp
    - var:tlrp
    - gradrollout
    - var:gradrollout
    - attngrad
    - var:attngrad
  metrics:
    - aic,protocol=var
    - clipped_information,protocol=var
  targets: label # Then a misclassified image is skipped before its curves are measured.
  images: 150
data:
  class_path: ImageNet
  init_args:
    image_size: 224
    crop_fraction: 0.875
