# Table 1 of "What is Important?". Each classifier is trained on its trial's dataset. Needs GPUs.
name: paper-masks
project: lightning_xai
method: grid
command:
  - ${env}
  - lightning_xai
  - evaluate
  - ${args}
  - --config=wandb.yaml
parameters:
  config: {values: [paper/pets_masks_evaluate.yaml, paper/cub_masks_evaluate.yaml]}
  evaluation.classifier: {values: [paper/pets_pretrained_baseline.yaml, paper/pets_baseline.yaml]}
