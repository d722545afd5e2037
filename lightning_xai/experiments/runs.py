"""The run that a config asks for: finding one that already is it, or opening a folder for it."""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_xai.core import InputError
from lightning_xai.core.files import lock_folder
from lightning_xai.core.source import source_hash
from lightning_xai.data import ImageDataModule
from lightning_xai.methods.class_paths import constructor_arguments
from lightning_xai.results import Run
from lightning_xai.results.migrations import spec_of_released_run
from lightning_xai.results.spec import DATA, DEVICES, SOURCE, RunSpec, settings_by_content

#: Among a spec's sources, the hash of a classifier whose name does not tell its contents.
NETWORK = "classifier"

_LOCK = ".lock"
_DRAFTS = ".*.partial"


@dataclass(frozen=True)
class PlannedRun:
    """A run that is about to be made, once its earlier stages are known.

    Attributes:
        command: ``fit``, ``validate``, ``test``, ``predict`` or ``evaluate``.
        name: For a new folder.
        settings: What its config.yaml will hold.
        spec: What another run must match to be used in its place.
        data: Its images.
        weights: The files of weights that it starts from, by the setting that names each.
        started: When it was planned, by ``time.monotonic``.
    """

    command: str
    name: str
    settings: dict[str, Any]
    spec: RunSpec
    data: ImageDataModule
    weights: dict[str, Path] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)

    def spec_of(self, run: Run) -> RunSpec:
        """Return a run's spec, to compare with this one."""
        data = self.data
        return RunSpec.read(run) or spec_of_released_run(
            run, self.spec, data.describe, data.last_modified, data.rebuild, self.weights
        )

    def is_met_by(self, run: Run) -> bool:
        """Return whether a run, finished or not, is this one."""
        with suppress(InputError):
            return self.spec_of(run).stands_for(self.spec)
        return False

    def finished(self, parents: list[Path]) -> Run | None:
        """Return the earliest finished training run with this spec in any of these folders."""
        return first_run(runs_in(parents), lambda run: _is_trained(run) and self.is_met_by(run))

    def near_miss(self, parents: list[Path]) -> str:
        """Say why the latest finished run with these settings is not this one, if there is any."""

        def has_these_settings(run: Run) -> bool:
            names = self.spec_of(run).differences(self.spec)
            return all(name in (DATA, DEVICES) or name.startswith(SOURCE) for name in names)

        latest_first = runs_in(parents)[::-1]
        run = first_run(latest_first, lambda run: _is_trained(run) and has_these_settings(run))
        if run is None:
            return ""
        spec = self.spec_of(run)
        if names := spec.differences(self.spec):
            return f" {run.folder} was started with {describe_change(spec, names[0], self.spec)}."
        return f" {run.folder} cannot be shown to have had these inputs from start to end."

    def write_start(self, run: Run, data_hash: str) -> None:
        """Store what the run is: its spec, its config, and the hash of its images' ids."""
        self.spec.write(run, data_hash, wandb_run=os.environ.get("WANDB_RUN_ID"))
        run.write_config(self.settings)

    def finish(self, run: Run, trainer: Trainer, metrics: dict[str, float], **facts: Any) -> None:
        """Write the summary, which marks the run as finished."""
        seed = self.settings["seed_everything"]
        run.write_summary(
            metrics,
            command=self.command,
            **facts,
            seed=None if seed is False else seed,
            hardware=describe_hardware(trainer),
            seconds=round(time.monotonic() - self.started, 1),
        )


def spec_of_config(
    config: dict[str, Any], contents: str, devices: int = 1, **sources: str
) -> RunSpec:
    """Return the spec of a resolved config.

    Args:
        config: With every setting, as config.yaml holds them.
        contents: The hash of its images.
        devices: How many processes it has, if that changes its result.
        **sources: Hashes of other code that it runs than that of the classes which it names.
    """
    settings, groups = settings_by_content(config), [config["data"]]
    if "evaluation" not in config:
        groups += [config["model"], config["trainer"] | {"logger": None}]
    sources |= {path: code for path, cls in _classes(groups) if (code := source_hash(cls))}
    owners: dict[str, type | None] = {"trainer": Trainer}
    owners |= {group: _named_class(config.get(group) or {}) for group in ("model", "data")}
    defaults = {
        f"{group}.{name}": json.loads(json.dumps(argument.default, default=repr))
        for group, owner in owners.items()
        for name, argument in (constructor_arguments(owner) if owner else {}).items()
    }
    at_default = tuple(name for name, value in settings.items() if value == defaults.get(name))
    return RunSpec(settings, contents, devices, sources, at_default)


def describe_change(before: RunSpec, name: str, now: RunSpec) -> str:
    """As ``RunSpec.describe_change``, which takes every source for a class's code."""
    if name == SOURCE + NETWORK:
        return "another classifier: its code, weights or settings have changed since"
    return before.describe_change(name, now)


def describe_hardware(trainer: Trainer) -> str:
    """Say how many devices of which kind a Trainer has, and its precision."""
    device = trainer.strategy.root_device
    if device.type == "cuda":
        kind = torch.cuda.get_device_name(device)
    else:
        kind = f"CPU ({torch.get_num_threads()} threads)" if device.type == "cpu" else device.type
    return f"{trainer.world_size} × {kind}, precision {trainer.precision}"


def runs_in(parents: list[Path]) -> list[Run]:
    """List the runs in these folders, oldest first."""
    started = {}
    for parent in parents:
        for config in parent.glob("*/config.yaml"):
            with suppress(OSError):
                started[Run(config.parent)] = config.stat().st_mtime
    return sorted(started, key=started.__getitem__)


def first_run(runs: list[Run], fits: Callable[[Run], bool]) -> Run | None:
    """Return the first of these runs that fits. Those that cannot be read do not."""
    for run in runs:
        with suppress(InputError):
            if fits(run):
                return run
    return None


def _is_trained(run: Run) -> bool:
    return run.best.is_file() and bool(run.read_summary())


def _named_class(value: dict[str, Any]) -> type | None:
    """Return the class of a ``class_path``, without importing: parsing the config has done so."""
    module, _, name = str(value.get("class_path")).rpartition(".")
    return getattr(sys.modules.get(module), name, None)


def _classes(value: Any) -> Iterator[tuple[str, type]]:
    """Yield every class that settings name, with its path."""
    if isinstance(value, dict):
        if cls := _named_class(value):
            yield value["class_path"], cls
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _classes(item)


def require_unused(folder: Path, remedy: str = "Give another folder.") -> None:
    """Refuse a folder that holds anything but the traces of a run that was killed as it began."""
    traces = {folder / _LOCK, folder / "wandb", *folder.glob(_DRAFTS)}
    with suppress(InputError):
        Run(folder).read_start()
        traces.add(Run(folder).start)
    if folder.is_file() or set(folder.glob("*")) - traces:
        raise InputError(
            f"{folder} is already in use, and nothing in it will be overwritten. {remedy}"
        )


def new_run(parent: Path, name: str) -> Run:
    """Create the first free one of ``name``, ``name-2`` and so on."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = parent / (name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return Run(folder)


def run_to_resume(parent: Path, asked: bool, fits: Callable[[Run], bool]) -> Run | None:
    """Return the latest run in a folder that fits, if the user has ``asked`` to resume one.

    Unasked, it is only an unfinished run that a W&B agent starts again under the same id.
    """
    trial = os.environ.get("WANDB_RUN_ID")

    def is_relaunched(run: Run) -> bool:
        return run.read_start().get("wandb_run") == trial and not run.summary.exists() and fits(run)

    if not (asked or trial):
        return None
    return first_run(runs_in([parent])[::-1], fits if asked else is_relaunched)


def lock_run(run: Run) -> AbstractContextManager[None]:
    """Keep other processes out of the folder, and remove it if nothing came to be written."""
    refusal = f"Another process is running in {run.folder}. Wait for it, or give another folder."
    return lock_folder(run.folder / _LOCK, refusal, [run.folder])


@contextmanager
def open_run(run: Run, resumed: bool) -> Iterator[None]:
    """Lock a run's folder, and delete the files that a killed process was still writing."""
    with lock_run(run):
        if not resumed:
            require_unused(run.folder)
        for folder in (run.folder, run.checkpoints, run.figures):
            for draft in folder.glob(_DRAFTS):
                draft.unlink(missing_ok=True)
        yield
