# The Part-Quad columns of VAR's Tables 1 and 3, with ImageNet's boxes as the regions.
# With --count 2, only ResNet-50 and ViT-B/16. Needs GPUs.
name: paper-var-part-quad
project: lightning_xai
method: grid
command:
  - ${env}
  - lightning_xai
  - evaluate
  - --config=paper/quad_imagenet_resnet_evaluate.yaml
  - --evaluation.grid.regions=masks
  - --config=wandb.yaml
  - ${args}
parameters:
  config:
    values:
      - paper/var/resnet50.yaml
      - paper/var/vit_b16.yaml
      - paper/var/wide_resnet50.yaml
      - paper/var/densenet121.yaml
      - paper/var/convnext.yaml
      - paper/var/vit_b8.yaml
      - paper/var/vit_b32.yaml
