# PA on Oxford Pets with a pretrained ResNet-18, sized for a laptop. Trains cpu/pets_ia.yaml first,
# or reuses its run.
seed_everything: 0
earlier_stage:
  data.crop_fraction: 1.0 # IA's maps are scored on whole images.
model:
  class_path: PA
  init_args:
    importance: cpu/pets_ia.yaml
    masked_share: 0.35
    architecture: resnet18.a1_in1k
    pretrained: true
    lr: 0.001
    schedule: cosine
    label_smoothing: 0.1
data:
  class_path: Pets
  init_args:
    image_size: 112
    batch_size: 48
    crop_scale: 0.35
    crop_fraction: 0.8 # The scale of an average training crop.
    cache: true
trainer:
  max_epochs: 2
