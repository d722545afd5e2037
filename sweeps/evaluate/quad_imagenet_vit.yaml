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
      - [biattn, "var,rescale=false:biattn"]
      - [tattn, "var,rescale=false:tattn"]
      - [inflow, "var,rescale=false:inflow"]
      - [tlrp, "var,rescale=false:tlrp"]
      - [gradrollout, "var,rescale=false:gradrollout"]
      - [attngrad, "var,rescale=false:attngrad"]
      - [attngradcam, "var,rescale=false:attngradcam"]
