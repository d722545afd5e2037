# Both stages, IA and then EA, on three seeds of Oxford Pets, sized for a laptop.
name: pipeline
project: lightning_xai
method: grid
metric: {name: val/accuracy, goal: maximize}
command:
  - ${env}
  - lightning_xai
  - fit
  - --config=cpu/pets_ea.yaml
  - --config=wandb.yaml
  - --config
  - ${args_json}
parameters:
  seed_everything: {values: [0, 1, 2]}
