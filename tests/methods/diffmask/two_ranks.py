"""Train under DDP, and write each rank's weights, draws and test metrics into a folder."""

import sys
from pathlib import Path

import torch
from lightning.pytorch import Callback, seed_everything

from tests.methods.diffmask.small import data, trainer, varied, weights


class Keep(Callback):
    def on_train_end(self, trainer, module):
        found = {
            "weights": weights(module),
            "draw": torch.rand(()),
            "steps": trainer.global_step,
            "logged": {name: float(value) for name, value in trainer.callback_metrics.items()},
        }
        torch.save(found, Path(sys.argv[1]) / f"{trainer.global_rank}.pt")


if __name__ == "__main__":
    seed_everything(0)
    # Forking spares each rank the import of torch; the strategy is plain DDP all the same.
    options = {"devices": 2, "strategy": "ddp_fork", "default_root_dir": sys.argv[1]}
    fitting = trainer(max_epochs=2, callbacks=[Keep()], gradient_clip_val=1, **options)
    fitting.fit(varied(draw="batch", cut="auto"), data(batch_size=4))
