# Training-free methods on the built-in data, for classifiers of three seeds.
name: evaluate-methods
project: lightning_xai
method: grid
command:
  - ${env}
  - lightning_xai
  - evaluate
  - --config=evaluate.yaml
  - --config=wandb.yaml
  - --config
  - ${args_json}
parameters:
  seed_everything: {values: [0, 1, 2]}
