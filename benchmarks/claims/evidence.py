"""Finding the runs behind a claim, and saying what their scores support."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_xai.core import InputError
from lightning_xai.core.configs import read_config
from lightning_xai.experiments.configs import find_config
from lightning_xai.results.report.reading import read_runs
from lightning_xai.results.report.runs import EvaluationRun, FinishedRun
from lightning_xai.results.report.statistics import Estimate, ImageTotals, estimates
from lightning_xai.results.report.training_runs import TrainingRun
from lightning_xai.results.spec import flat_settings

#: One line of a table, by the headings of its columns.
Row = dict[str, str]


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
        self, recipe: str, seeds: Iterable[int], changes: Mapping[str, Any] | None = None
    ) -> list[TrainingRun]:
        """Return a run for each seed that has all of a packaged recipe's settings.

        Args:
            recipe: Its name. The earlier stage that it names is not compared.
            seeds: Each must have such a run.
            changes: Settings in place of the recipe's, under dotted names.
        """
        stated = flat_settings(read_config(find_config(recipe)))
        wanted = {
            name: value
            for name, value in stated.items()
            if "." in name and not str(value).endswith(".yaml")
        } | dict(changes or {})
        fitting = {
            run.seed: run
            for run in self._trainings
            if all(run.settings.get(name) == value for name, value in wanted.items())
        }
        if missing := [seed for seed in seeds if seed not in fitting]:
            raise NotMeasuredError(f"{recipe} with seed {missing[0]} {changes or ''}".strip())
        return [fitting[seed] for seed in seeds]

    @cached_property
    def _trainings(self) -> list[TrainingRun]:
        runs = (run for run in _read(self.folder) if isinstance(run, TrainingRun))
        return [run for run in runs if (run.command, run.split) == ("fit", "test")]


def _read(folder: Path) -> list[FinishedRun]:
    try:
        return read_runs([folder])[0]
    except InputError:
        return []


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
    table: Callable[[Runs], Iterable[Row]]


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
    """Write a number with a true minus sign, and without a sign if it rounds to zero."""
    rounded = round(value, digits) + 0.0
    return f"{rounded:{'+' if signed and rounded else ''}.{digits}f}".replace("-", "−")


def with_interval(found: Estimate, digits: int = 2, signed: bool = False) -> str:
    """Write a mean with its 95% interval."""
    ends = ", ".join(number(end, digits) for end in (found.low, found.high))
    return f"{number(found.mean, digits, signed)} [{ends}]"


def holds(is_met: bool) -> str:
    """Judge a target that is set for a mean."""
    return "Yes" if is_met else "**No**"


def above(found: Estimate, bound: float = 0.0) -> str:
    """Judge the claim that a mean is above a bound, by its interval."""
    return "Unclear" if found.low <= bound <= found.high else holds(found.low > bound)
