# Tables 2, 4 and 5 of "What is Important?" on Oxford Pets, sized for a laptop.
# IA is in the report as the earlier stage, which is trained once for each seed.
name: cpu-pets-accuracy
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
      - cpu/pets_baseline.yaml
      - cpu/pets_pa.yaml
      - cpu/pets_ea.yaml
  seed_everything: {values: [0, 1, 2]}
