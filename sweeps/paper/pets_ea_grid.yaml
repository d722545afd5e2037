# EA on Oxford Pets, for each patch size and embedding size of "What is Important?". Needs GPUs.
# The sizes are those of the earlier stage, which each trial trains or reuses.
name: paper-pets-ea-grid
project: lightning_xai
method: grid
metric: {name: val/accuracy, goal: maximize}
command:
  - ${env}
  - lightning_xai
  - fit
  - --config=paper/pets_ea.yaml
  - --config=wandb.yaml
  - ${args}
parameters:
  earlier_stage.model.patch_size: {values: [4, 8, 16, 32, 56, 112]}
  earlier_stage.model.embedding_size: {values: [16, 32, 64, 128, 256, 512]}
  seed_everything: {values: [0, 1, 2]}
