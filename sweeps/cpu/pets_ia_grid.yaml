# Figures 5, 19 and 22 of "What is Important?" on Oxford Pets, sized for a laptop.
name: cpu-pets-ia-grid
project: lightning_xai
method: grid
metric: {name: val/accuracy, goal: maximize}
command:
  - ${env}
  - lightning_xai
  - fit
  - --config=cpu/pets_ia.yaml
  - --config=wandb.yaml
  - --config
  - ${args_json}
parameters:
  model.patch_size: {values: [8, 16, 56]}
  model.embedding_size: {values: [96, 32]}
  seed_everything: {values: [0, 1]}
