# DiffMask against training-free methods on the counting task, on three seeds.
name: evaluate-diffmask
project: lightning_xai
method: grid
command:
  - ${env}
  - lightning_xai
  - evaluate
  - --config=diffmask.yaml
  - --config=wandb.yaml
  - --config
  - ${args_json}
parameters:
  seed_everything: {values: [0, 1, 2]}
