"""Finding the runs behind a claim, and saying what their scores support."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from lightning_xai.core import InputError
from lightning_xai.core.configs import read_config
from lightning_xai.experiments.configs import find_config
from lightning_xai.results import Run
from lightning_xai.results.report import formatting
from lightning_xai.results.report.reading import read_runs
from lightning_xai.results.report.runs import EvaluationRun, FinishedRun
from lightning_xai.results.report.statistics import Estimate, ImageTotals, estimates
from lightning_xai.results.report.training_runs import TrainingRun
from lightning_xai.results.spec import RunSpec, flat_settings, settings_by_content

#: One line of a table, by the headings of its columns.
Row = dict[str, str]
AnyRun = TypeVar("AnyRun", bound=FinishedRun)

SEEDS = (0, 1, 2)
_TESTED = "limit_test_batches"
# What a run has settled by itself, or what only says that the data is a sample.
_FILLED_IN = (
    *("seed_everything", "trainer.inference_mode", "data.allow_missing", "data.flip"),
    *("data.image_size", "data.resize", "data.crop_fraction", "data.interpolation"),
)


class NotMeasuredError(Exception):
    """A run that a table needs has not finished."""


class Runs:
    """The finished runs in a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def evaluations(self, name: str) -> list[EvaluationRun]:
        """Return those in or below the subfolder of this name."""
        found = [run for run in _read(self.folder / name) if isinstance(run, EvaluationRun)]
        if not found:
            raise NotMeasuredError(name)
        return found

    def trainings(
        self, recipe: str, seeds: Sequence[int], changes: Mapping[str, Any] | None = None
    ) -> list[TrainingRun]:
        """Return, for each seed, a run of a packaged recipe with no other change than these."""
        runs = of_seeds(self._of_recipe(recipe, changes or {}), seeds, f"{recipe} {changes or ''}")
        return [next(run for run in runs if run.seed == seed) for seed in seeds]

    def _of_recipe(self, recipe: str, changes: Mapping[str, Any]) -> list[TrainingRun]:
        config = read_config(find_config(recipe))
        stated, limit = flat_settings(config) | dict(changes), config["trainer"].get(_TESTED)
        allowed = {name: [value] for name, value in stated.items() if "." in name}
        for name, value in stated.items():
            if str(value).endswith(".yaml"):  # An earlier stage, which a spec knows by its weights.
                group, option = name.split(".")
                files = (str(Run(run.folder).best) for run in self._of_recipe(value, {}))
                named = ({group: {option: file}} for file in files)
                allowed[name] = [settings_by_content(one)[name] for one in named]

        def fits(run: TrainingRun) -> bool:
            spec = RunSpec.read(Run(run.folder))
            return (
                spec is not None
                and not spec.changed
                and all(spec.settings.get(name) in values for name, values in allowed.items())
                and spec.settings.keys() <= {*allowed, *spec.defaults, *_FILLED_IN}
                and run.settings[f"trainer.{_TESTED}"] == limit
            )

        return [run for run in self._trainings if fits(run)]

    @cached_property
    def _trainings(self) -> list[TrainingRun]:
        runs = (run for run in _read(self.folder) if isinstance(run, TrainingRun))
        return [run for run in runs if (run.command, run.split) == ("fit", "test")]


def of_seeds(runs: list[AnyRun], seeds: Sequence[int], name: str) -> list[AnyRun]:
    """Return the runs, if every seed is among them."""
    if missing := set(seeds) - {run.seed for run in runs}:
        raise NotMeasuredError(f"seed {min(missing)} of {name}".strip())
    return runs


def _read(folder: Path) -> list[FinishedRun]:
    try:
        return read_runs([folder])[0]
    except InputError:
        return []


@dataclass(frozen=True)
class ByModel:
    """A table whose rows for one model need no run of another.

    Attributes:
        models: The title of each model, by its name in the runs' folders.
        rows: Yields one model's rows.
    """

    models: Mapping[str, str]
    rows: Callable[[Runs, str], Iterable[Row]]


@dataclass(frozen=True)
class Claim:
    """A table of docs/results.md.

    Attributes:
        key: Its name in the page's markers.
        commands: What makes its runs, without the command's own name and the data's place.
        table: Yields its rows.
    """

    key: str
    commands: Sequence[str]
    table: Callable[[Runs], Iterable[Row]] | ByModel


def scored(runs: Sequence[EvaluationRun], explainer: str, metric: str) -> pd.Series:
    """Return each image's score, averaged over its targets and the runs' seeds."""
    if not all((explainer, metric) in run.scores for run in runs):
        raise NotMeasuredError(f"{metric} of {explainer} in {runs[0].folder.name}")
    return _by_image([run.scores[explainer, metric] for run in runs])


def tested(runs: Sequence[TrainingRun], metric: str) -> pd.Series:
    """Return each test image's score, averaged over the runs' seeds."""
    return _by_image([run.measured[None][metric].scores for run in runs])


def _by_image(scores: Sequence[pd.Series]) -> pd.Series:
    return pd.concat(scores).groupby(level="id").mean().dropna()


def estimate(scores: pd.Series) -> Estimate:
    """Return the mean of the images' scores, with the interval that a report would give."""
    return estimates([ImageTotals.of_scores(scores.dropna())])[0]


def number(value: float, digits: int = 2, signed: bool = False) -> str:
    """Write a number as a report does, but without a sign if it rounds to zero."""
    return formatting.number(value, digits, "+" if signed and round(value, digits) else "")


def with_interval(found: Estimate, digits: int = 2, signed: bool = False) -> str:
    """Write a mean with its 95% interval."""
    ends = ", ".join(number(end, digits) for end in (found.low, found.high))
    return f"{number(found.mean, digits, signed)} [{ends}]"


def holds(is_met: bool) -> str:
    """Judge a target that is set for a mean."""
    return "Yes" if is_met else "**No**"


def above(found: Estimate, bound: float = 0.0) -> str:
    """Judge the claim that a mean is above a bound, by its interval."""
    return holds(found.low > bound) if found.low > bound or found.high < bound else "Unclear"


def worst(*verdicts: str) -> str:
    """Judge a claim of which all these are parts."""
    return min(verdicts, key=[holds(False), "Unclear", holds(True)].index)
