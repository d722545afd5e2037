# IA, the first stage, on the built-in data. Offline; about a minute on two cores.
# ImportanceNet has one block. With more, it sees the whole object and signals the class itself.
seed_everything: 0
model:
  class_path: IA
  init_args:
    patch_size: 8
    embedding_size: 32
    head: conv
    important_share: 0.2
    importance_widths: [16, 16]
    importance_strides: [4, 1]
    component_widths: [16, 24, 32, 32]
    component_strides: [4, 1, 2, 1]
    optimizer: muon
    lr: 0.005
    schedule: cosine
data:
  class_path: Synthetic
  init_args:
    batch_size: 32
trainer:
  max_epochs: 4
