# Table 3 of "What is Important?", whose t is 0.3 on Imagenette and 0.1 elsewhere. Needs GPUs.
name: paper-pretrained
project: lightning_xai
method: grid
metric: {name: val/accuracy, goal: maximize}
command:
  - ${env}
  - lightning_xai
  - fit
  - --config=paper/pets_pretrained_baseline.yaml
  - --config=wandb.yaml
  - ${args}
parameters:
  config: {values: [data/pets.yaml, data/cars.yaml, data/imagenette.yaml, data/cub.yaml]}
  model.architecture: {values: [resnet50.tv_in1k, efficientnet_b4.ra2_in1k]}
  model.threshold: {values: [0.0, 0.1, 0.3]}
  seed_everything: {values: [0, 1, 2]}
