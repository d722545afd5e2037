"""The two checkpoints of a run."""

from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_xai.results import Run


class RunCheckpoint(ModelCheckpoint):
    """Keeps one file up to date: the best by a metric, or without one, the latest.

    Lightning's ``save_last`` is written only when the best changes, so each has its own callback.
    """

    def __init__(self, path: Path, monitor: str | None = None, mode: str = "min") -> None:
        super().__init__(
            path.parent,
            path.stem,
            monitor,
            mode=mode,
            save_on_train_epoch_end=None if monitor else True,
            enable_version_counter=False,
        )
        self.path = path.resolve()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Recall the score to beat if its file is here, even though the folder has moved."""
        if self.path.is_file():
            path = str(self.path)
            moved = {
                "dirpath": self.dirpath,
                "best_model_path": path,
                "kth_best_model_path": path,
                "best_k_models": dict(
                    zip([path], state_dict["best_k_models"].values(), strict=False)
                ),
            }
            super().load_state_dict(state_dict | moved)


def run_checkpoints(run: Run, monitor: tuple[str, str]) -> list[RunCheckpoint]:
    """Return the callbacks of the best and the last, in that order, so the last knows the best."""
    return [RunCheckpoint(run.best, *monitor), RunCheckpoint(run.last)]
