# Table 3 of "What is Important?" on Oxford Pets, sized for a laptop.
name: cpu-pets-pretrained
project: lightning_xai
method: grid
metric: {name: val/accuracy, goal: maximize}
command:
  - ${env}
  - lightning_xai
  - fit
  - ${args}
  - --config=wandb.yaml
parameters:
  config:
    values:
      - cpu/pets_pretrained_baseline.yaml
      - cpu/pets_pretrained_pa.yaml
  seed_everything: {values: [0]}
