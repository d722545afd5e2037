"""Train under DDP with the callback and without, and write what each rank ends with."""

import sys
from pathlib import Path

import torch
from lightning.pytorch import Callback

from lightning_xai.evaluation import ExplanationLogger
from tests.evaluation.logger.theirs import state_of, touchy_run


class Keep(Callback):
    def __init__(self, name):
        self.name = name

    def on_train_end(self, trainer, module):
        found = state_of(module), {k: float(v) for k, v in trainer.callback_metrics.items()}
        torch.save(found, Path(sys.argv[1], f"{self.name}{trainer.global_rank}.pt"))


if __name__ == "__main__":
    options = {"devices": 2, "strategy": "ddp_fork"}
    touchy_run(sys.argv[1], Keep("without"), **options)
    callback = ExplanationLogger("gradcam", "deletion,points=3", images=3)
    touchy_run(sys.argv[1], callback, Keep("with"), **options)
