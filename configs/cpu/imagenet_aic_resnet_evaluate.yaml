# VAR's insertion table for ResNet-50, with short paths. Give it ImageNet's own files: images that
# were compressed again distort the axis of information.
seed_everything: 0
evaluation:
  classifier: resnet50.tv_in1k
  explainers:
    - gradcam
    - var:gradcam
    - gbp,absolute=false
    - var:gbp,absolute=false
    - guidedgradcam,absolute=false
    - var:guidedgradcam,absolute=false
    - ixg
    - var:ixg
    - ig,steps=8
    - var:ig,steps=8
    - lrp
    - var:lrp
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
