"""The signals with which a scheduler or a sweep agent asks a command to stop."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

#: The exit status of a command that was asked to stop.
STOPPED = 128 + signal.SIGTERM
#: That of one which Ctrl-C stopped.
INTERRUPTED = 128 + signal.SIGINT
#: Set once this process has been asked to stop.
asked = threading.Event()

# SLURM can send SIGUSR1 ahead of a job's time limit.
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_PARENT = "LIGHTNING_XAI_PARENT"
_POLL_SECONDS = 0.5


class Stopped(SystemExit):
    """The process has been asked to stop."""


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
    raise Stopped
