# Table 1 of "What is Important?" on Oxford Pets, for both classifiers, sized for a laptop.
name: cpu-pets-masks
project: lightning_xai
method: grid
command:
  - ${env}
  - lightning_xai
  - evaluate
  - ${args}
  - --config=wandb.yaml
parameters:
  config: {values: [cpu/pets_pretrained_masks_evaluate.yaml, cpu/pets_masks_evaluate.yaml]}
