# VAR's Figure 6 for ResNet-50 and ViT-B/16, sized for a laptop.
name: cpu-var-randomisation
project: lightning_xai
method: grid
command:
  - ${env}
  - lightning_xai
  - evaluate
  - ${args}
  - --config=wandb.yaml
parameters:
  config:
    values:
      - cpu/imagenet_randomisation_resnet_evaluate.yaml
      - cpu/imagenet_randomisation_vit_evaluate.yaml
