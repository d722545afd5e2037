# Refined AHA beside every method for a ViT. The slow ones have reduced settings.
seed_everything: 0
earlier_stage:
  data.batch_size: 16
evaluation:
  classifier: cpu/pets_vit.yaml
  explainers:
    - cpu/pets_aha.yaml
    - cpu/pets_aha.yaml,refine_steps=10
    - gradcam
    - var,rescale=false:gradcam
    - gradcam++
    - saliency
    - ixg
    - ig,steps=8
    - gradshap,samples=8
    - gbp,absolute=false
    - guidedgradcam,absolute=false
    - rollout
    - gradrollout
    - generic
    - tlrp
    - tattn,steps=8
    - biattn,steps=8
    - inflow
    - attngrad
    - attngradcam,pooled=true
    - libra
    - occlusion,window=28,stride=14
    - rise,masks=150,centred=false
    - tis,masks=128,centred=false
  metrics:
    - insertion_minus_deletion,points=11
    - seconds
  images: 8
data:
  class_path: Pets
  init_args:
    image_size: 112
    batch_size: 4
    crop_scale: 0.6
