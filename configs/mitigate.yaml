# Fine-tunes a classifier against what its audit has flagged. Give this after the config that
# trained it, whose data and learning rate stay, and name the trained model:
#   --config RUN/config.yaml --config mitigate.yaml --model.start_from RUN --model.mitigate AUDIT
ckpt_path: null
model:
  class_path: Classification
  init_args:
    mitigate: audit
    mitigate_share: 0.8
    schedule: cosine
trainer:
  max_epochs: 5
