# A random search for IA's rates on the built-in data. It is judged on validation, and tests nothing.
# Say how many trials to run with --count.
name: random
project: lightning_xai
method: random
metric: {name: val/accuracy, goal: maximize}
command:
  - ${env}
  - lightning_xai
  - fit
  - --config=ia.yaml
  - --config=wandb.yaml
  - --trainer.limit_test_batches=0
  - --config
  - ${args_json}
parameters:
  model.lr: {distribution: log_uniform_values, min: 0.001, max: 0.02}
  model.weight_decay: {values: [0.01, 0.1]}
