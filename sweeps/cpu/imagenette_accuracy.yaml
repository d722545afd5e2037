# Tables 2, 4 and 5 of "What is Important?" on Imagenette, sized for a laptop.
# IA is in the report as the earlier stage, which is trained once for each seed.
name: cpu-imagenette-accuracy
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
      - cpu/imagenette_baseline.yaml
      - cpu/imagenette_pa.yaml
      - cpu/imagenette_ea.yaml
  seed_everything: {values: [0]}
