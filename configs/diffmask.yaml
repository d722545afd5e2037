# DiffMask on the counting task, after the small ViT that it explains. Offline; about a minute.
seed_everything: 0
model:
  class_path: DiffMask
  init_args:
    classifier: counting_vit.yaml
    margin: 0.05
    initial_masked: 0.3
    hidden_width: 32
    draw: image
    multiplier: 2
    lr: 0.003
    baseline_lr: 0.1
    multiplier_lr: 0.02
    weight_decay: 2
    warmup_steps: 100
data:
  class_path: Counting
  init_args:
    batch_size: 32
trainer:
  max_epochs: 8
# For 'evaluate': the paper's Figure 2 as a table. Heatmaps have no scale of their own, so there
# is a column for each way of bringing them to the threshold of 0.5.
evaluation:
  explainers: [rollout, gradcam, tlrp]
  metrics:
    - as is: counting_faithfulness
    - over the maximum: counting_faithfulness,scaling=max
    - over the range: counting_faithfulness,scaling=range
    - best threshold: counting_faithfulness,scaling=best
  images: 200
