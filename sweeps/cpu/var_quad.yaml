# The Quad-ImageNet columns of VAR's Table 1 for ResNet-50 and ViT-B/16, sized for a laptop.
name: cpu-var-quad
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
      - cpu/quad_imagenet_resnet_evaluate.yaml
      - cpu/quad_imagenet_resnet_rest_evaluate.yaml
      - cpu/quad_imagenet_vit_evaluate.yaml
      - cpu/quad_imagenet_vit_rest_evaluate.yaml
