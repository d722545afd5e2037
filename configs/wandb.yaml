# Mirror the run to Weights & Biases. Run `wandb login` first, or set WANDB_MODE=offline.
# Runs that differ only in their seeds share a group.
trainer:
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: lightning_xai
