# DiffMask on five seeds, on the counting task. Each explains the ViT of its own seed.
name: seeds-diffmask
project: lightning_xai
method: grid
metric: {name: val/selection, goal: minimize}
command:
  - ${env}
  - lightning_xai
  - fit
  - --config=diffmask.yaml
  - --config=wandb.yaml
  - --config
  - ${args_json}
parameters:
  seed_everything: {values: [0, 1, 2, 3, 4]}
