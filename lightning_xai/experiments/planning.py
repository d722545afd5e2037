"""From a command's resolved config to its RunSpec, and from a RunSpec to the runs that have it."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_xai.core import InputError
from lightning_xai.core.source import source_hash
from lightning_xai.data import ImageDataModule
from lightning_xai.methods.class_paths import constructor_arguments
from lightning_xai.results import Run
from lightning_xai.results.migrations import spec_of_released_run
from lightning_xai.results.spec import DATA, DEVICES, SOURCE, RunSpec, names_a_file


@dataclass(frozen=True)
class Wanted:
    """The run that a command would make.

    Attributes:
        spec: Its spec.
        data: Its images.
        weights: The files of weights that it starts from.
    """

    spec: RunSpec
    data: ImageDataModule
    weights: dict[str, Path]

    def spec_of(self, run: Run) -> RunSpec:
        """Return a run's spec, to compare with this one."""
        return RunSpec.read(run) or spec_of_released_run(
            run,
            self.spec,
            self.data.describe,
            self.data.last_modified,
            self.data.rebuild,
            self.weights,
        )

    def is_met_by(self, run: Run) -> bool:
        """Return whether a run, finished or not, is this one."""
        with suppress(InputError):
            return self.spec_of(run).stands_for(self.spec)
        return False

    def finished(self, parents: list[Path]) -> Run | None:
        """Return the earliest finished training run with this spec in any of these folders."""
        for run in runs_in(parents):
            with suppress(InputError):
                if run.best.is_file() and run.read_summary() and self.is_met_by(run):
                    return run
        return None

    def near_miss(self, parents: list[Path]) -> str:
        """Say why the latest finished run with these settings is not this one, if there is any."""
        for run in reversed(runs_in(parents)):
            with suppress(InputError):
                if not (run.best.is_file() and run.read_summary()):
                    continue
                spec = self.spec_of(run)
                names = spec.differences(self.spec)
                if not all(name in (DATA, DEVICES) or name.startswith(SOURCE) for name in names):
                    continue
                if names:
                    return f" {run.folder} was started with {worded(names[0], spec, self.spec)}."
                return f" {run.folder} cannot be shown to have had these inputs from start to end."
        return ""


def latest(parent: Path, fits: Callable[[Run], bool]) -> Run | None:
    """Return the latest run in this folder that fits. Those that cannot be read do not."""
    for run in reversed(runs_in([parent])):
        with suppress(InputError):
            if fits(run):
                return run
    return None


def runs_in(parents: list[Path]) -> list[Run]:
    """List the runs in these folders, oldest first."""
    started = {}
    for parent in parents:
        for config in parent.glob("*/config.yaml"):
            with suppress(OSError):
                started[Run(config.parent)] = config.stat().st_mtime
    return sorted(started, key=started.__getitem__)


def worded(name: str, before: RunSpec, now: RunSpec) -> str:
    """Say how a run was started, where that differs from what is asked for now."""
    if name == DATA:
        return "other images, masks, labels, class names or splits: these have changed since"
    if name.startswith(SOURCE):
        return f"another {name}: its code, or the version of Python, has changed since"
    old, new = before.values.get(name), now.values.get(name)
    if names_a_file(old) or names_a_file(new):
        return f"another file as its {name}"
    return f"{'devices' if name == DEVICES else name} = {old}, not {new}"


def user_sources(settings: Any) -> dict[str, str]:
    """Return a hash of the code of each of the user's classes that a parsed config names."""
    found = {path: source_hash(cls) for path, cls in _classes(settings)}
    return {path: source for path, source in found.items() if source}


def at_default(config: dict[str, Any], settings: dict[str, Any]) -> tuple[str, ...]:
    """Name the settings of a spec that have the value which their class gives them by itself."""
    owners: dict[str, type] = {"trainer": Trainer}
    for group in ("model", "data"):
        if config.get(group):
            owners[group] = next(_classes(config[group]))[1]
    defaults = {
        f"{group}.{name}": json.loads(json.dumps(argument.default, default=repr))
        for group, owner in owners.items()
        for name, argument in constructor_arguments(owner).items()
    }
    return tuple(name for name, value in settings.items() if value == defaults.get(name))


def _classes(value: Any) -> Iterator[tuple[str, type]]:
    """Yield the classes that settings name, outermost first. Parsing them has imported each."""
    if isinstance(value, dict):
        module, _, name = str(value.get("class_path")).rpartition(".")
        if cls := getattr(sys.modules.get(module), name, None):
            yield value["class_path"], cls
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _classes(item)
