# A classifier that has learned the planted corner mark in place of the object. Offline.
# With --data.shortcut false, the same model learns the object.
seed_everything: 0
evaluation:
  classifier: classifier.yaml
  explainers: [gradcam, gbp, ixg, "ig,steps=16", "occlusion,window=8,stride=8"]
  metrics: [region_attribution, pointing_game, insertion_minus_deletion]
  images: 64
data:
  class_path: Synthetic
  init_args:
    shortcut: true
    batch_size: 32
