"""Train under plain DDP, and write each rank's weights and logged metrics into a folder."""

import sys
from pathlib import Path

import torch
from lightning.pytorch import Callback, seed_everything

from tests.methods.aha.small import for_rings, rings, trainer


class Keep(Callback):
    def on_train_end(self, trainer, module):
        logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
        found = {"weights": module.state_dict(), "draw": torch.rand(()), "logged": logged}
        torch.save(found, Path(sys.argv[1]) / f"{trainer.global_rank}.pt")


if __name__ == "__main__":
    seed_everything(0)
    options = {"devices": 2, "strategy": "ddp_fork", "default_root_dir": sys.argv[1]}
    fitting = trainer(max_epochs=2, callbacks=[Keep()], accumulate_grad_batches=2, **options)
    fitting.fit(for_rings(), rings())
