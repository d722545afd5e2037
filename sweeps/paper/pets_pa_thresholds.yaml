# PA on Oxford Pets, blanking the patches below each threshold, and then those above it.
# The trials of one seed share one IA. Needs GPUs.
name: paper-pets-pa-thresholds
project: lightning_xai
method: grid
metric: {name: val/accuracy, goal: maximize}
command:
  - ${env}
  - lightning_xai
  - fit
  - --config=paper/pets_pa.yaml
  - --config=wandb.yaml
  - --config
  - ${args_json}
parameters:
  model.variant: {values: [original, modified]}
  model.threshold: {values: [0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0]}
  seed_everything: {values: [0, 1, 2]}
