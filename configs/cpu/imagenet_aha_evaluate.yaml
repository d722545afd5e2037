# Refined AHA beside every method for a CNN. The slow ones have reduced settings.
seed_everything: 0
evaluation:
  classifier: resnet18.a1_in1k
  explainers:
    - cpu/imagenet_aha.yaml
    - cpu/imagenet_aha.yaml,refine_steps=10
    - gradcam
    - var,rescale=false:gradcam
    - gradcam++
    - saliency
    - ixg
    - ig,steps=8
    - gradshap,samples=8
    - gbp,absolute=false
    - guidedgradcam,absolute=false
    - lrp
    - occlusion,window=32,stride=16
    - rise,masks=300,centred=false
  metrics:
    - insertion_minus_deletion,points=11
    - seconds
  images: 12
data:
  class_path: ImageNet
  init_args:
    image_size: 128
    crop_fraction: 1.0 # The whole central square, whatever the classifier's own crop.
    batch_size: 4
    crop_scale: 0.3
    limit: 1000
    val_fraction: 0.1
