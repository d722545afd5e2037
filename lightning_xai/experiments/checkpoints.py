"""The best and the latest checkpoint of a run, and continuing exactly from within an epoch."""

import time
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.utilities import move_data_to_device
from torchmetrics import Metric

from lightning_xai.core import InputError, derive_seed
from lightning_xai.core.ranks import gathered
from lightning_xai.data.loading import Shard
from lightning_xai.experiments.signals import asked, stop_now
from lightning_xai.experiments.tracking import CSVLog
from lightning_xai.results.migrations import RENAMED_METRICS


class Resumable(Checkpoint):
    """Saves between two steps, with each process's random streams and running metrics.

    Args:
        path: The run's latest checkpoint.
        minutes: How long an epoch may go without a save.
    """

    def __init__(self, path: Path, minutes: float) -> None:
        if not minutes >= 0:
            raise InputError(f"save_minutes is {minutes}. Give 0 or more.")
        self.path = path
        self.minutes = minutes
        self._saved_at = time.monotonic()
        self._saving: list[Any] = []
        self._loaded: list[Any] = []

    def state_dict(self) -> dict[str, Any]:
        """Return the processes' states. An epoch's end needs none: the next starts afresh."""
        return {"ranks": self._saving} if self._saving else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep the states until training starts."""
        self._loaded = state_dict["ranks"]

    def on_save_checkpoint(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Write the log first, so that it is never behind a checkpoint."""
        _write_log(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Go to where the checkpoint was written."""
        loop = trainer.fit_loop
        self._saved_at = time.monotonic()
        if loop.restarted_on_epoch_end:
            # With max_steps, Lightning would end that epoch again and skip one of the data's.
            loop.epoch_progress.increment_completed()
            loop.reset_restart_stage()
            loop.epoch_loop.restarting = False
        elif loop.restarted_mid_epoch:
            done = loop.epoch_loop.batch_progress.current.ready
            _start_at(trainer, done if done < trainer.num_training_batches else 0)
            if len(self._loaded) == trainer.world_size:
                _restore(pl_module, self._loaded[trainer.global_rank])
            else:
                parts = torch.initial_seed(), trainer.global_step, trainer.global_rank
                torch.manual_seed(derive_seed(*parts))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Stop if asked to. The epoch before has just been saved."""
        _write_log(trainer)
        self._saved_at = time.monotonic()
        if _on_any_rank(trainer, asked.is_set())[0]:
            stop_now()

    on_train_end = on_train_epoch_start

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Save if it is time, or save and stop if asked to."""
        _start_at(trainer, 0)
        done = batch_idx + 1
        ending = done == trainer.num_training_batches or trainer.global_step == trainer.max_steps
        # A checkpoint holds no gradients, and an epoch's end has a checkpoint of its own.
        if done % trainer.accumulate_grad_batches or ending:
            return
        late = time.monotonic() - self._saved_at >= 60 * self.minutes
        due, stop = _on_any_rank(trainer, late, asked.is_set())
        if due or stop:
            self._save(trainer, pl_module)
        if stop:
            stop_now()

    def _save(self, trainer: Trainer, module: LightningModule) -> None:
        self._saving = gathered(_state(module), trainer.world_size)
        trainer.save_checkpoint(self.path)
        self._saving, self._saved_at = [], time.monotonic()


def _on_any_rank(trainer: Trainer, *flags: bool) -> list[bool]:
    """Return whether each flag is set in any process, since their clocks and signals differ."""
    if trainer.world_size == 1:
        return list(flags)
    counts = torch.tensor(flags, dtype=torch.float32, device=trainer.strategy.root_device)
    return trainer.strategy.reduce(counts, reduce_op="sum").bool().tolist()


def _write_log(trainer: Trainer) -> None:
    for logger in trainer.loggers:
        if isinstance(logger, CSVLog):
            logger.finalize("running")


def _start_at(trainer: Trainer, batches: int) -> None:
    """Have the next pass over the training images leave out this many batches, unread."""
    loader: Any = trainer.train_dataloader
    if isinstance(shard := getattr(loader, "sampler", None), Shard):
        shard.start = batches * loader.batch_size
        if batches:
            warnings.filterwarnings("ignore", ".*your dataloader is not resumable")


def _state(module: LightningModule) -> dict[str, Any]:
    device = module.device
    streams = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        streams[device.type] = torch.get_device_module(device).get_rng_state(device)
    metrics = {
        name: metric.metric_state
        for name, metric in module.named_modules()
        if isinstance(metric, Metric) and metric.update_called
    }
    return {"streams": streams, "metrics": move_data_to_device(metrics, "cpu")}


def _restore(module: LightningModule, state: dict[str, Any]) -> None:
    device, streams = module.device, state["streams"]
    torch.set_rng_state(streams["cpu"])
    if device.type != "cpu" and device.type in streams:
        torch.get_device_module(device).set_rng_state(streams[device.type], device)
    for name, values in move_data_to_device(state["metrics"], device).items():
        for key, value in values.items():
            setattr(module.get_submodule(RENAMED_METRICS.get(name, name)), key, value)


class RunCheckpoint(ModelCheckpoint):
    """Keeps one file up to date: the best by a metric, or without one, the latest.

    Lightning's ``save_last`` is written only when the best changes, so each has its own callback.

    Attributes:
        validated_step: The step of the latest validation, if it is known.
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
        self.validated_step: int | None = None
        self._later_wins = monitor in ("val/accuracy", "val/auroc")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Also note the step."""
        super().on_validation_end(trainer, pl_module)
        if not trainer.sanity_checking:
            self.validated_step = trainer.global_step

    def check_monitor_top_k(self, trainer: Trainer, current: torch.Tensor | None = None) -> bool:
        """Give a tie to the later weights. On few images, these scores peak before maps settle."""
        best = self.best_model_score if self._later_wins else None
        is_tied = current is not None and best is not None and float(current) == float(best)
        return is_tied or super().check_monitor_top_k(trainer, current)

    def state_dict(self) -> dict[str, Any]:
        """Also store who wins a tie, and when the weights were last validated."""
        own = {"later_wins": self._later_wins, "validated_step": self.validated_step}
        return super().state_dict() | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Recall the score to beat if its file is here, even though the folder has moved."""
        self._later_wins = state_dict.get("later_wins", self.monitor == "val/auroc")
        self.validated_step = state_dict.get("validated_step")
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
