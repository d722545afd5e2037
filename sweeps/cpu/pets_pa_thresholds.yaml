# Figures 7 and 9 of "What is Important?" on Oxford Pets, sized for a laptop. The trials share one IA.
name: cpu-pets-pa-thresholds
project: lightning_xai
method: grid
metric: {name: val/accuracy, goal: maximize}
command:
  - ${env}
  - lightning_xai
  - fit
  - --config=cpu/pets_pa.yaml
  - --config=wandb.yaml
  - --config
  - ${args_json}
parameters:
  model.variant: {values: [original, modified]}
  model.threshold: {values: [0.002, 0.02, 0.1, 0.5, 0.9]}
  model.masked_share: {value: null}
  trainer.max_epochs: {value: 20}
