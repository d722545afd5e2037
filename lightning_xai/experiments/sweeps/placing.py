"""Finding each trial's folder: a run that has its RunSpec, or else a new one."""

import io
import itertools
import shutil
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path

from lightning_xai.core import InputError
from lightning_xai.core.configs import read_config
from lightning_xai.core.unused import allowing_unused
from lightning_xai.experiments.console import quiet_lightning
from lightning_xai.experiments.evaluation import settle
from lightning_xai.experiments.evaluation_config import EvaluationExperiment, can_grow_into
from lightning_xai.experiments.experiment import Experiment
from lightning_xai.experiments.planning import Wanted, runs_in
from lightning_xai.experiments.sweeps.running import trial_arguments
from lightning_xai.experiments.sweeps.trials import Trial
from lightning_xai.experiments.training import planned_fit, trained_model
from lightning_xai.results import Run
from lightning_xai.results.spec import RunSpec


def placed(trials: list[Trial], out: Path) -> list[Trial]:
    """Return the trials under the names of their folders in ``out``.

    A folder's name only says which values a trial has. Whether it holds that trial is decided by
    its spec, so a trial whose images, stages or code have changed gets a new folder.
    """
    runs, found = runs_in([out]), []
    taken: set[str] = set()
    for trial in trials:
        earlier = [run for run in runs if trial.may_be_in(run.folder.name)]
        may_borrow = trial.args[0] == "evaluate" and any(run.protocol.exists() for run in runs)
        with quiet_lightning():
            command = _settled(trial, out) if earlier or may_borrow else None
            wanted = command.wanted() if command else None
        own = (r for r in earlier if command and wanted and _holds(r, command, wanted))
        if run := next((run for run in own if run.folder.name not in taken), None):
            trial = replace(trial, name=run.folder.name)
        else:
            donor = _donor(wanted, runs) if wanted and may_borrow else None
            trial = replace(trial, name=_free_name(trial.name, out, taken), donor=donor)
        taken.add(trial.name)
        found.append(trial)
    return found


def borrow_scores(trial: Trial, out: Path) -> None:
    """Begin a new trial as an unfinished copy of its donor, so that it scores only what is new."""
    if trial.donor is None or (out / trial.name).exists():
        return
    donor, draft = Run(trial.donor), out / f".{trial.name}"
    shutil.rmtree(draft, ignore_errors=True)
    shutil.copytree(donor.folder / "images", draft / "images")
    for file in (donor.config, donor.start):
        shutil.copy(file, draft)
    draft.rename(out / trial.name)


def _settled(trial: Trial, out: Path) -> Experiment | None:
    """Return a trial's command with its stages found, or ``None`` if no run can hold it yet."""
    name, *args = trial_arguments(trial, out)
    # What is wrong with a trial is for its own process to say.
    with suppress(InputError), redirect_stdout(io.StringIO()), allowing_unused():
        if name == "evaluate":
            settle(evaluation := EvaluationExperiment(name, args), train=False)
            return evaluation
        command = Experiment(name, args)
        if name == "fit":
            planned_fit(command, train=False)
        else:
            trained_model(command)
        return command
    return None


def _holds(run: Run, command: Experiment, wanted: Wanted) -> bool:
    """Also compare what changes a trial's scores, but not the weights that a later stage uses."""
    if not wanted.is_met_by(run):
        return False
    stored, now = read_config(run.config), command.settings
    tested = [config["trainer"].get("limit_test_batches") for config in (stored, now)]
    return tested[0] == tested[1] and stored.get("speed") == now["speed"]


def _donor(wanted: Wanted, runs: list[Run]) -> Path | None:
    """Return the evaluation of the same classifier and images that shares the most with this."""
    best, most = None, 0
    for run in runs:
        with suppress(InputError):
            spec = RunSpec.read(run)
            if spec and (run.folder / "images").is_dir() and can_grow_into(wanted, run):
                shared = spec.sources.items() & wanted.spec.sources.items()
                rows = sum(name.startswith("row ") for name, _ in shared)
                if rows and len(shared) >= most:
                    best, most = run.folder, len(shared)
    return best


def _free_name(name: str, out: Path, taken: set[str]) -> str:
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(one for one in names if one not in taken and not Run(out / one).config.exists())
