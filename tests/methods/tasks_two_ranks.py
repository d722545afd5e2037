"""Train each task under DDP, and write its checkpoint and its logged scores into a folder."""

import json
import sys
from pathlib import Path

from lightning.pytorch import Callback

from lightning_xai.methods import IA
from tests.methods.blobs import NARROW, Blobs, shape, trainer


class Keep(Callback):
    def on_train_end(self, trainer, module):
        path = Path(sys.argv[1], module.task)
        trainer.save_checkpoint(path.with_suffix(".ckpt"))
        if trainer.is_global_zero:
            logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
            path.with_suffix(".json").write_text(json.dumps(logged))


if __name__ == "__main__":
    for task in ("multilabel", "regression"):
        data = Blobs(task, count=32, batch_size=5)
        options = {"devices": 2, "strategy": "ddp_fork", "default_root_dir": sys.argv[1]}
        trainer(max_epochs=1, callbacks=[Keep()], **options).fit(IA(**NARROW, **shape(data)), data)
