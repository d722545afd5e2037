# IA on Oxford Pets, for each patch size and embedding size of "What is Important?". Needs GPUs.
name: paper-pets-ia-grid
project: lightning_xai
method: grid
metric: {name: val/accuracy, goal: maximize}
command:
  - ${env}
  - lightning_xai
  - fit
  - --config=paper/pets_ia.yaml
  - --config=wandb.yaml
  - --config
  - ${args_json}
parameters:
  model.patch_size: {values: [4, 8, 16, 32, 56, 112]}
  model.embedding_size: {values: [16, 32, 64, 128, 256, 512]}
  seed_everything: {values: [0, 1, 2]}
