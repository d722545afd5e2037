# Mirror the run to Weights & Biases. Run `wandb login` first, or set WANDB_MODE=offline.
# The project is WANDB_PROJECT, or else lightning_xai. Seeds of one run share a group.
trainer:
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
