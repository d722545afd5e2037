"""The signals with which a scheduler or a sweep agent asks a run to stop.

Lightning's own handlers are replaced. Under DDP they start a collective wherever the signal finds
each rank, which can hang. Under SLURM they save in the middle of a step, to a file that Lightning
then tests in place of the best checkpoint.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException

#: The exit status of a command that was asked to stop.
STOPPED = 128 + signal.SIGTERM
#: Set once this process has been asked to stop.
asked = threading.Event()

# SLURM can send SIGUSR1 ahead of a job's time limit.
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_PARENT = "LIGHTNING_XAI_PARENT"
_POLL_SECONDS = 0.5


def ending_with_this_process() -> dict[str, str]:
    """Return the variables that stop a command started from here if this process is killed."""
    # Windows does not tell a process that its parent has gone.
    return {_PARENT: str(os.getpid())} if os.name == "posix" else {}


def watch_parent() -> None:
    """Ask this process to stop once the sweep, or the later stage, that started it has gone."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    # The ranks that this process starts have another parent.
    if parent := os.environ.pop(_PARENT, None):
        threading.Thread(target=watch, args=[int(parent)], daemon=True).start()


def on_stop(action: Callable[[], object] | None) -> dict[int, Any]:
    """From now on, note each request and then take this action. Return the former handlers."""

    def handle(*_: object) -> None:
        asked.set()
        if action is not None:
            action()

    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: signal.signal(number, handle) for number in _SIGNALS}


@contextmanager
def stopping(action: Callable[[], object]) -> Iterator[None]:
    """Take this action on a request that comes within the block."""
    asked.clear()
    former = on_stop(action)
    try:
        yield
    finally:
        for number, handler in former.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def stop_now() -> None:
    """End the command. Every file is written whole or not at all, so any moment will do."""
    raise SIGTERMException


class StopSignals(Callback):
    """Stops scoring at once. Training only notes the request, so that it can save first."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Take over the signals."""
        action = None if trainer.state.fn == TrainerFn.FITTING else partial(_stop_all, trainer)
        on_stop(action)
        if action is not None and asked.is_set():
            action()

    on_validation_start = on_test_start = on_predict_start = on_train_start


def _stop_all(trainer: Trainer) -> None:
    if trainer.strategy.launcher is not None:
        trainer.strategy.launcher.kill(signal.SIGTERM)
    stop_now()
