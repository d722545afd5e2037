# A small ViT that counts the red cells of a 3×3 grid: the earlier stage of diffmask.yaml. Offline.
seed_everything: 0
model:
  class_path: Classification
  init_args:
    architecture: vit_tiny_patch16_224
    architecture_options: {embed_dim: 32, depth: 3, num_heads: 2, mlp_ratio: 2}
    lr: 0.002
    schedule: cosine
data:
  class_path: Counting
  init_args:
    batch_size: 32
trainer:
  max_epochs: 5
