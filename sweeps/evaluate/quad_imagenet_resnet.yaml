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
      - [gradcam, "var,rescale=false:gradcam"]
      - ["gbp,absolute=false", "var,rescale=false:gbp,absolute=false"]
      - ["guidedgradcam,absolute=false", "var,rescale=false:guidedgradcam,absolute=false"]
      - [ixg, "var,rescale=false:ixg"]
      - ["ig,steps=128,quadrature=even", "var,rescale=false:ig,steps=128,quadrature=even"]
      - [lrp, "var,rescale=false:lrp"]
