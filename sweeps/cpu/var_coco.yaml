# The COCO columns of VAR's Table 1 for ResNet-50 and ViT-B/16, sized for a laptop.
name: cpu-var-coco
project: lightning_xai
method: grid
command:
  - ${env}
  - lightning_xai
  - evaluate
  - ${args}
  - --config=wandb.yaml
parameters:
  config: {values: [cpu/coco_resnet_evaluate.yaml, cpu/coco_vit_evaluate.yaml]}
