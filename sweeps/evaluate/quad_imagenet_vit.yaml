# VAR's localisation table for ViT-B/16. Each trial is one method, with and without VAR.
name: evaluate-quad-imagenet-vit
project: lightning_xai
method: grid
command:
  - ${env}
  - lightning_xai
  - evaluate
  - --config=paper/quad_imagenet_vit_evaluate.yaml
  - --config=wandb.yaml
  - --config
  - ${args_json}
parameters:
  evaluation.explainers:
    values:
      - [biattn, "var:biattn"]
      - [tattn, "var:tattn"]
      - [inflow, "var:inflow"]
      - [tlrp, "var:tlrp"]
      - [gradrollout, "var:gradrollout"]
      - [attngrad, "var:attngrad"]
      - [attngradcam, "var:attngradcam"]
