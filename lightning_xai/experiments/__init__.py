"""Runs and what makes them: configs, run folders, earlier stages, the trainer, W&B and sweeps."""
