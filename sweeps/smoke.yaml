# IA, briefly, on three seeds: checks that sweeps work here. Offline.
name: smoke
project: lightning_xai
method: grid
metric: {name: val/accuracy, goal: maximize}
command:
  - ${env}
  - lightning_xai
  - fit
  - --config=ia.yaml
  - --config=wandb.yaml
  - --data.limit=128
  - --trainer.max_epochs=2
  - --config
  - ${args_json}
parameters:
  seed_everything: {values: [0, 1, 2]}
