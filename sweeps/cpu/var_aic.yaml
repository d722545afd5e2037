# VAR's Table 2 for ResNet-50 and ViT-B/16, sized for a laptop.
name: cpu-var-aic
project: lightning_xai
method: grid
command:
  - ${env}
  - lightning_xai
  - evaluate
  - ${args}
  - --config=wandb.yaml
parameters:
  config: {values: [cpu/imagenet_aic_resnet_evaluate.yaml, cpu/imagenet_aic_vit_evaluate.yaml]}
