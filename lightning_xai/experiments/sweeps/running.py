"""Finding each trial's folder, and running trials side by side in processes of their own."""

import io
import itertools
import os
import shutil
import subprocess
import sys
import time
from collections import deque
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from lightning_xai.core import InputError
from lightning_xai.core.configs import read_config
from lightning_xai.core.unused import allowing_unused
from lightning_xai.experiments.configs import PACKAGED_SWEEPS
from lightning_xai.experiments.console import quiet_lightning, rank_zero_print
from lightning_xai.experiments.evaluation import can_grow_into
from lightning_xai.experiments.evaluation_config import EvaluationExperiment
from lightning_xai.experiments.experiment import Experiment
from lightning_xai.experiments.runs import PlannedRun, runs_in
from lightning_xai.experiments.signals import STOPPED, asked, ending_with_this_process, stopping
from lightning_xai.experiments.sweeps.trials import Trial
from lightning_xai.experiments.training import planned_fit, trained_model
from lightning_xai.results import Run
from lightning_xai.results.lineage import stored_settings
from lightning_xai.results.spec import RunSpec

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
    return [command, *places, "--resume"] if command in ("fit", "evaluate") else [command, *places]


def is_finished(trial: Trial, out: Path) -> bool:
    """Return whether the trial's run has ended well."""
    return Run(out / trial.name).summary.is_file()


@dataclass(frozen=True)
class _StartedTrial:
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
    running: list[_StartedTrial] = []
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


def _start(trial: Trial, out: Path, slot: Slot) -> _StartedTrial:
    log = out / "logs" / f"{trial.name}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    command = [*PROGRAM, *trial_arguments(trial, out)]
    variables = slot | ending_with_this_process()
    with log.open("ab") as stream:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream, env=variables
        )
    rank_zero_print(f"Started {trial.name}")
    return _StartedTrial(trial, slot, log, process, time.monotonic())


def _outcome(job: _StartedTrial, out: Path) -> str:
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


def placed(trials: list[Trial], out: Path) -> list[Trial]:
    """Return the trials under the names of their folders in ``out``.

    A folder's name only says which values a trial has. Whether it holds that trial is decided by
    its spec, so a trial whose images, stages or code have changed gets a new folder.
    """
    runs, found = runs_in([out]), []
    taken: set[str] = set()
    for trial in trials:
        earlier = [run for run in runs if trial.may_be_in(run.folder.name)]
        may_reuse = trial.args[0] == "evaluate" and any(run.protocol.exists() for run in runs)
        planned = _planned(trial, out) if earlier or may_reuse else None
        own = (run for run in earlier if planned and _holds(run, planned))
        if run := next((run for run in own if run.folder.name not in taken), None):
            trial = replace(trial, name=run.folder.name)
        else:
            base_run = _base_run(planned, runs) if planned and may_reuse else None
            trial = replace(trial, name=_free_name(trial.name, out, taken), base_run=base_run)
        taken.add(trial.name)
        found.append(trial)
    return found


def reuse_scores(trial: Trial, out: Path) -> None:
    """Begin a trial as an unfinished copy of its base run, so that it scores only what is new."""
    if trial.base_run is None or (out / trial.name).exists():
        return
    base_run, draft = Run(trial.base_run), out / f".{trial.name}"
    shutil.rmtree(draft, ignore_errors=True)
    shutil.copytree(base_run.folder / "images", draft / "images")
    for file in (base_run.config, base_run.start):
        shutil.copy(file, draft)
    draft.rename(out / trial.name)


def default_folder(path: Path) -> Path:
    """Return the folder for the trials of the sweep in this file."""
    path = path.resolve()
    packaged = path.is_relative_to(PACKAGED_SWEEPS)
    name = path.relative_to(PACKAGED_SWEEPS) if packaged else Path(path.name)
    return Path("runs", "-".join(["sweep", *name.with_suffix("").parts]))


def with_stages(trials: list[Path], out: Path) -> list[Path]:
    """Return the trials' folders after those of their earlier stages, which ``out`` also holds."""
    stages = set()
    for trial in trials:
        with suppress(InputError):  # The report names a run that it cannot read.
            named = (Path(str(value)) for value in stored_settings(Run(trial)).values())
            stages |= {path.parent.parent for path in named if path.suffix == ".ckpt"}
    return [*sorted(stage for stage in stages if stage.parent == out.resolve()), *trials]


def _planned(trial: Trial, out: Path) -> PlannedRun | None:
    """Return the run that a trial makes, or ``None`` if its earlier stages are not trained yet."""
    name, *args = trial_arguments(trial, out)
    # What is wrong with a trial is for its own process to say.
    with suppress(InputError), redirect_stdout(io.StringIO()), allowing_unused(), quiet_lightning():
        if name == "evaluate":
            return EvaluationExperiment(name, args).job(train=False).planned
        experiment = Experiment(name, args)
        if name == "fit":
            return planned_fit(experiment, train=False)
        trained_model(experiment)
        return experiment.planned()
    return None


def _holds(run: Run, planned: PlannedRun) -> bool:
    """Also compare what changes a trial's scores, but not the weights that a later stage uses."""
    if not planned.is_met_by(run):
        return False
    stored, now = read_config(run.config), planned.settings
    tested = [config["trainer"].get("limit_test_batches") for config in (stored, now)]
    return tested[0] == tested[1] and stored.get("speed") == now["speed"]


def _base_run(planned: PlannedRun, runs: list[Run]) -> Path | None:
    """Return the evaluation of the same classifier and images that shares the most with this."""
    best, most = None, 0
    for run in runs:
        with suppress(InputError):
            spec = RunSpec.read(run)
            if spec and (run.folder / "images").is_dir() and can_grow_into(planned, run):
                shared = spec.sources.items() & planned.spec.sources.items()
                rows = sum(name.startswith("row ") for name, _ in shared)
                if rows and len(shared) >= most:
                    best, most = run.folder, len(shared)
    return best


def _free_name(name: str, out: Path, taken: set[str]) -> str:
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(one for one in names if one not in taken and not Run(out / one).config.exists())
