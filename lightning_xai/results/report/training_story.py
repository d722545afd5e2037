"""What a newcomer reads first of some training runs: the result, the priors, and the progress."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from lightning_xai.results.report.labels import Settings, listed
from lightning_xai.results.report.tables import Cell, Row, ScoreTable
from lightning_xai.results.report.training_runs import TrainingRun
from lightning_xai.viz.charts import Chart, Line

#: The score that sums up each task's predictions, as a sentence names it.
SCORE_WORDS = {"accuracy": "accuracy", "auroc": "AUROC", "r2": "R²"}
# That of accuracy depends on a split's labels, which only a test stores.
_CHANCE = {"auroc": 0.5, "r2": 0.0}
_GUESSING = {
    "accuracy": "Always naming the most common class gets {:.1%}.",
    "auroc": "Guessing gets {:.1f}.",
    "r2": "Always predicting the mean gets {:g}.",
}
_TRAINED = {
    "pretrained": "It started from published weights, which have seen other images.",
    "start_from": "It started from trained weights.",
    "backbone": "It reads the features of a second pretrained network.",
}
# The validation scores that are drawn over the training, with their axes' labels.
_FOLLOWED = SCORE_WORDS | {
    "macro_iou": "macro IoU with the masks",
    "kl": "KL divergence",
    "kept": "share of patches kept",
    "insertion_minus_deletion": "insertion − deletion",
}


def conclusion(table: ScoreTable, run: TrainingRun, main: str) -> str:
    """Say the main result, and whether it rests on only a part of the test images."""
    result = _result(table, run, main)
    if result and run.images < run.split_size:
        part = f"the first {run.images:,} of the {run.split_size:,} test images"
        if run.classes:
            part += ", which show " + (f"{run.classes:,} classes" if run.classes > 1 else "1 class")
        return f"{result} This is only for {part}."
    return result


def _result(table: ScoreTable, run: TrainingRun, main: str) -> str:
    """Say how the leading row predicts beside chance, and whether its maps beat the controls."""
    scores = {
        column.name: {
            row: cell
            for row, cell in table.column_cells(column).items()
            if not row.control and not pd.isna(cell.estimate.mean)
        }
        for column in table.columns
    }
    if cells := scores.get(main):
        row = max(cells, key=lambda one: cells[one].estimate.mean)
        words, form = SCORE_WORDS[main], ".1%" if main == "accuracy" else ".3f"
        first = "the highest" if len(cells) > 1 else "a"
        words = f"{'validation' if run.split == 'val' else 'test'} {words}"
        value = f"{words}{',' if len(cells) > 1 else ' of'} {cells[row].estimate.mean:{form}}"
        sentences = [f"{row.caption} has {first} {value}."]
        if (level := _CHANCE.get(main, run.majority)) is not None:
            sentences.append(_GUESSING[main].format(level))
            found = cells[row].estimate
            if (found.mean if pd.isna(found.low) else found.low) <= level:
                maps = ", so its maps may mean nothing" if row.scope else ""
                advice = "Train for more epochs, or on more images."
                sentences.append(f"The model is not clearly better than that{maps}. {advice}")
            else:
                sentences.append("The model is better than that.")
        return " ".join([*sentences, *_of_maps(scores.get("macro_iou", {}).get(row), row)])
    if len(kept := scores.get("kept", {})) == 1 and "agreement" in scores:
        ((row, cell),) = kept.items()
        return (
            f"{row.caption} removes {1 - cell.estimate.mean:.0%} of the patches, and "
            f"{scores['agreement'][row].estimate.mean:.0%} of the predictions stay the same."
        )
    if len(areas := scores.get("insertion_minus_deletion", {})) == 1:
        ((row, cell),) = areas.items()
        return (
            f"{row.label} has an insertion minus deletion of {cell.estimate.mean:.3f}. A random "
            "map gets about 0. To compare it with other methods, use evaluate."
        )
    return ""


def _of_maps(overlap: Cell | None, row: Row) -> Iterator[str]:
    if overlap is None and row.scope:
        yield "No test image has a mask, so no test score says whether its maps are right."
    elif overlap is not None and overlap.beats_controls:
        yield "By macro IoU, its maps match the masks better than a centred blob and noise do."
    elif overlap is not None:
        yield "By macro IoU, its maps do not clearly beat both controls, a centred blob and noise."


def priors(settings: Mapping[Row, Settings]) -> list[str]:
    """Say what each row was told, beyond the images and their labels."""
    told: dict[str, list[str]] = {}
    for row, own in settings.items():
        for name, value in own.items():
            if name in ("important_share", "importance.important_share") and value is not None:
                text = (
                    f"important_share says that about {value:.0%} of the patches matter. So the "
                    "size of the marked area is not learned from the labels alone."
                )
            elif name in _TRAINED and value:
                text = _TRAINED[name]
            else:
                continue
            told.setdefault(text, []).append(row.label)
    return [f"{listed([*dict.fromkeys(rows)])}: {text}" for text, rows in told.items()]


def missed_shares(
    runs: Mapping[Row, Sequence[TrainingRun]], told: Mapping[Row, Settings]
) -> Iterator[str]:
    """Say where the test maps are far from an IA's ``important_share``."""
    for row, seeds in runs.items():
        wanted = told[row].get("important_share")
        found = [float((run.maps[1] > 0.5).mean()) for run in seeds if run.maps is not None]
        if wanted is not None and found and abs((mean := sum(found) / len(found)) - wanted) > 0.1:
            yield (
                f"{row.label} marks {mean:.0%} of the test patches, where important_share asks for "
                f"{wanted:.0%}. That level settles only after many steps: train for longer."
            )


def progress_charts(runs: Mapping[Row, Sequence[TrainingRun]]) -> Iterator[Chart]:
    """Yield a chart of each main validation score over the steps, if there were several."""
    for score, words in _FOLLOWED.items():
        lines, controls = [], {}
        for style, (row, seeds) in enumerate(runs.items()):
            logs = pd.concat(run.validations for run in seeds)
            if score in logs and len(curve := logs[score].dropna().groupby(level=0)) > 1:
                means = curve.mean()
                lines.append(Line(row.caption, means.index, means, style, spread=curve.std()))
                if f"centre/{score}" in logs:
                    controls["centred blob"] = logs[f"centre/{score}"].mean()
        if lines:
            controls |= {"chance": _CHANCE[score]} if score in _CHANCE else {}
            ends = min(line.x[0] for line in lines), max(line.x[-1] for line in lines)
            lines += [
                Line(name, ends, [value] * 2, style, control=True)
                for style, (name, value) in enumerate(controls.items())
            ]
            yield Chart(f"Validation {words}", "", lines, ("training step", words))
