# AHA on five seeds, on the built-in data. Each explains the classifier of its own seed.
name: seeds-aha
project: lightning_xai
method: grid
metric: {name: val/insertion_minus_deletion, goal: maximize}
command:
  - ${env}
  - lightning_xai
  - fit
  - --config=aha.yaml
  - --config=wandb.yaml
  - --config
  - ${args_json}
parameters:
  seed_everything: {values: [0, 1, 2, 3, 4]}
