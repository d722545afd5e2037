# VAR's insertion table, for ResNet-50. Needs a GPU.
# For another model, add one of the overlays in paper/var/.
seed_everything: 0
evaluation:
  classifier: resnet50.tv_in1k
  explainers:
    - gradcam
    - var,rescale=false:gradcam
    - gbp,absolute=false
    - var,rescale=false:gbp,absolute=false
    - guidedgradcam,absolute=false
    - var,rescale=false:guidedgradcam,absolute=false
    - ixg
    - var,rescale=false:ixg
    - ig,steps=128,quadrature=even
    - var,rescale=false:ig,steps=128,quadrature=even
    - lrp
    - var,rescale=false:lrp
  metrics:
    - aic,protocol=var
    - clipped_information,protocol=var
  images: 1000
  keep_maps: false
data:
  class_path: ImageNet
  init_args:
    image_size: 224
    crop_fraction: 0.875
    num_workers: 4
