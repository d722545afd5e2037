# IA against a tuned blob, on the plain images and on pets that are moved off the centre.
name: cpu-pets-blob
project: lightning_xai
method: grid
command:
  - ${env}
  - lightning_xai
  - evaluate
  - --config=cpu/pets_blob_evaluate.yaml
  - --config=wandb.yaml
  - --config
  - ${args_json}
parameters:
  evaluation.off_centre: {values: [null, 0.35]}
  seed_everything: {values: [0, 1, 2]}
