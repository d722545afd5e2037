"""Saying how well the explained models predict, whatever their task."""

from collections.abc import Sequence
from statistics import fmean

import pandas as pd

from lightning_xai.core.errors import counted
from lightning_xai.results.report.labels import listed
from lightning_xai.results.report.runs import EvaluationRun


def judged_classifiers(runs: Sequence[EvaluationRun]) -> list[EvaluationRun]:
    """Return a run for each set of weights whose predictions the labels can judge."""
    by_weights: dict[str, EvaluationRun] = {}
    for run in sorted(runs, key=lambda run: run.mistakes is None):
        if run.accuracy is not None or run.performance is not None:
            by_weights.setdefault(run.weights, run)
    return list(by_weights.values())


def mean_accuracy(runs: Sequence[EvaluationRun]) -> float | None:
    """Return the mean accuracy, if each image has one right class."""
    accuracies = [run.accuracy for run in runs if run.accuracy is not None]
    return fmean(accuracies) if accuracies else None


def verdict_on(runs: Sequence[EvaluationRun]) -> str:
    """Return a sentence or two on the mistakes of :func:`judged_classifiers`."""
    if not runs:
        return ""
    who = "The model is" if len(runs) == 1 else f"The {len(runs)} models are"
    task, count = runs[0].task, runs[0].settings["images"]
    images = counted(count, "image")
    if task == "multiclass":
        wrong = listed([f"{round((1 - (run.accuracy or 0)) * count):,}" for run in runs])
        return f"{who} wrong on {wrong} of {images}."
    scores = pd.concat([run.performance for run in runs]).groupby(level=0, sort=False).mean()
    if task == "regression":
        errors = listed([f"{error:,.4g} in {name}" for name, error in scores["mae"].items()])
        return f"{who} off by {errors}, on average over {images}."
    wrong = listed([f"{len(run.mistakes):,}" for run in runs if run.mistakes is not None])
    sentence = f"{who} wrong about at least one label on {wrong} of {images}."
    if all(run.mistakes is not None and run.mistakes.empty for run in runs):
        sentence = f"{who} right about every label of {images}."
    if (areas := scores["auroc"].dropna()).empty:
        return sentence
    return f"{sentence} The mean AUROC of {counted(len(areas), 'label')} is {areas.mean():.3f}."
