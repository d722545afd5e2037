# VAR's Figures 6 and 8 to 14, with a trial for each model.
# With --count 2, only ResNet-50 and ViT-B/16. Needs GPUs.
name: paper-var-randomisation
project: lightning_xai
method: grid
command:
  - ${env}
  - lightning_xai
  - evaluate
  - --config=paper/imagenet_randomisation_evaluate.yaml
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
