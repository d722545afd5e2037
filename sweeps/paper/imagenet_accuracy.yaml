# Appendix C of "What is Important?". IA is in the report as the earlier stage. Needs GPUs.
name: paper-imagenet-accuracy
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
  config: {values: [paper/imagenet_ea.yaml, paper/imagenet_baseline.yaml, paper/imagenet_pa.yaml]}
