# AHA against training-free methods on the built-in data, on three seeds.
name: evaluate-aha
project: lightning_xai
method: grid
command:
  - ${env}
  - lightning_xai
  - evaluate
  - --config=aha.yaml
  - --config=wandb.yaml
  - --evaluation.explainers=[gradcam,ig,rise]
  - --config
  - ${args_json}
parameters:
  seed_everything: {values: [0, 1, 2]}
