# Fine-tunes a classifier on images that lack one cell, for the in-domain score of single_deletion.
# Give this after the config that trained it, whose data and learning rate stay:
#   --config RUN/config.yaml --config in_domain.yaml --model.start_from RUN
ckpt_path: null
model:
  class_path: Classification
  init_args:
    delete_cell: 4
    schedule: cosine
trainer:
  max_epochs: 30
