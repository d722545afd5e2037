"""Running trials side by side, each in a process of its own."""

import os
import subprocess
import sys
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import torch

from lightning_xai.experiments.console import rank_zero_print
from lightning_xai.experiments.signals import STOPPED, asked, ending_with_this_process, stopping
from lightning_xai.experiments.sweeps.trials import Trial
from lightning_xai.results import Run

PROGRAM = [sys.executable, "-m", "lightning_xai"]

_POLL_SECONDS = 0.05
_ERROR = "lightning_xai: error: "
_TAIL_BYTES = 4096

Slot = dict[str, str]


def device_slots(jobs: int | None) -> list[Slot]:
    """Return the environment of each trial that may run at once: by default, one for each GPU."""
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",")[:count] if visible else list(map(str, range(count)))
    jobs = jobs or max(count, 1)
    shared = {"WANDB_MODE": "offline"}
    if jobs > 1:
        shared["OMP_NUM_THREADS"] = str(max(torch.get_num_threads() // jobs, 1))
    own = [{"CUDA_VISIBLE_DEVICES": gpus[at % count]} if count else {} for at in range(jobs)]
    return [{**shared, **os.environ, **device} for device in own]


def trial_arguments(trial: Trial, out: Path) -> list[str]:
    """Return a trial's command line, with its folder. Its earlier stages go beside that."""
    command, *options = trial.args
    places = [f"--trainer.default_root_dir={out}", *options, f"--run_dir={out / trial.name}"]
    return [command, *places, *["--resume"] * (command in ("fit", "evaluate"))]


def is_finished(trial: Trial, out: Path) -> bool:
    """Return whether the trial's run has ended well."""
    return Run(out / trial.name).summary.is_file()


@dataclass(frozen=True)
class _Job:
    trial: Trial
    slot: Slot
    log: Path
    process: subprocess.Popen[bytes]
    started: float


def run_trials(trials: list[Trial], out: Path, slots: list[Slot]) -> None:
    """Run each trial in the next free slot, whatever becomes of the others.

    Raises:
        SystemExit: If asked to stop, once the running trials have saved and ended.
    """
    waiting, free, ended = deque(trials), deque(slots), 0
    running: list[_Job] = []
    with stopping(lambda: None):
        try:
            while (waiting or running) and not asked.is_set():
                while waiting and free:
                    running.append(_start(waiting.popleft(), out, free.popleft()))
                time.sleep(_POLL_SECONDS)
                for job in [job for job in running if job.process.poll() is not None]:
                    running.remove(job)
                    free.append(job.slot)
                    ended += 1
                    rank_zero_print(
                        f"[{ended}/{len(trials)}] {job.trial.name}: {_outcome(job, out)}"
                    )
        finally:
            for job in running:
                job.process.terminate()
            for job in running:
                job.process.wait()
        if asked.is_set():
            rank_zero_print("Stopped. The same command continues the sweep.")
            raise SystemExit(STOPPED)


def _start(trial: Trial, out: Path, slot: Slot) -> _Job:
    log = out / "logs" / f"{trial.name}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    command = [*PROGRAM, *trial_arguments(trial, out)]
    variables = slot | ending_with_this_process()
    with log.open("ab") as stream:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream, env=variables
        )
    rank_zero_print(f"Started {trial.name}")
    return _Job(trial, slot, log, process, time.monotonic())


def _outcome(job: _Job, out: Path) -> str:
    status = job.process.returncode
    if is_finished(job.trial, out):
        return f"finished in {time.monotonic() - job.started:.0f} s"
    with job.log.open("rb") as stream:
        stream.seek(max(job.log.stat().st_size - _TAIL_BYTES, 0))
        tail = stream.read().decode(errors="replace").strip()
    # Bad input ends in a message of a few lines, and a crash in its exception.
    reason = tail.rpartition(_ERROR if status == 2 and _ERROR in tail else "\n")[2]
    how = f"was killed by signal {-status}" if status < 0 else f"failed with status {status}"
    return "\n    ".join([f"{how}. See {job.log}", *reason.splitlines()[:8]])
