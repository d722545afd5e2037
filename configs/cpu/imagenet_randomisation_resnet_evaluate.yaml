# VAR's randomisation check for ResNet-50, sized for a laptop: 112 pixels and short paths.
# The four columns share their maps. The last shows a map that changes only in sign.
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
    - ig,steps=4
    - var:ig,steps=4
    - lrp
    - var:lrp
  metrics:
    - randomisation
    - randomisation,similarity=pearson
    - randomisation,similarity=cosine
    - randomisation,negatives=abs
  images: 34
data:
  class_path: ImageNet
  init_args:
    image_size: 112
    crop_fraction: 0.875
