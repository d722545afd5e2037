# VAR's randomisation check for ResNet-50, sized for a laptop: 112 pixels and short paths.
# The four columns share their maps. The last shows a map that changes only in sign.
seed_everything: 0
evaluation:
  classifier: resnet50.a1_in1k
  explainers:
    - gradcam
    - var,rescale=false:gradcam
    - gbp,absolute=false
    - var,rescale=false:gbp,absolute=false
    - guidedgradcam,absolute=false
    - var,rescale=false:guidedgradcam,absolute=false
    - ixg
    - var,rescale=false:ixg
    - ig,steps=4
    - var,rescale=false:ig,steps=4
    - lrp
    - var,rescale=false:lrp
  metrics:
    - randomisation
    - randomisation,similarity=pearson
    - randomisation,similarity=cosine
    - randomisation,negatives=abs
  images: 5
data:
  class_path: ImageNet
  init_args:
    image_size: 112
    crop_fraction: 0.875
