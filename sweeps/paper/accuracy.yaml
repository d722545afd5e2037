# Table 2 of "What is Important?". Needs GPUs. The IAs of Pets and Imagenette are in the report as
# EA's earlier stages; on Cars and CUB the best IA is another than EA's.
name: paper-accuracy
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
      - paper/pets_ea.yaml
      - paper/pets_baseline.yaml
      - paper/pets_pa.yaml
      - paper/cars_ia.yaml
      - paper/cars_ea.yaml
      - paper/cars_baseline.yaml
      - paper/cars_pa.yaml
      - paper/imagenette_ea.yaml
      - paper/imagenette_baseline.yaml
      - paper/imagenette_pa.yaml
      - paper/cub_ia.yaml
      - paper/cub_ea.yaml
      - paper/cub_baseline.yaml
      - paper/cub_pa.yaml
  seed_everything: {values: [0, 1, 2]}
