# VAR's localisation table for ResNet-50. Each trial is one method, with and without VAR.
name: evaluate-quad-imagenet-resnet
project: lightning_xai
method: grid
command:
  - ${env}
  - lightning_xai
  - evaluate
  - --config=paper/quad_imagenet_resnet_evaluate.yaml
  - --config=wandb.yaml
  - --config
  - ${args_json}
parameters:
  evaluation.explainers:
    values:
      - [gradcam, "var:gradcam"]
      - [gbp, "var:gbp"]
      - [guidedgradcam, "var:guidedgradcam"]
      - [ixg, "var:ixg"]
      - ["ig,steps=128,quadrature=even", "var:ig,steps=128,quadrature=even"]
      - [lrp, "var:lrp"]
