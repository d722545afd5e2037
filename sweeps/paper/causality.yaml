# Tables 4 and 5 of "What is Important?": the threshold curves of EA(16, 128). Needs GPUs.
name: paper-causality
project: lightning_xai
method: grid
metric: {name: val/accuracy, goal: maximize}
command:
  - ${env}
  - lightning_xai
  - fit
  - --config=paper/cub_ea.yaml
  - --config=wandb.yaml
  - ${args}
parameters:
  config: {values: [data/pets.yaml, data/cars.yaml, data/imagenette.yaml, data/cub.yaml]}
