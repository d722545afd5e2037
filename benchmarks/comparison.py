"""One model's part of the README's table, and how its default method stands in it.

The first run is an evaluation of ``cpu/imagenet_MODEL_comparison.yaml``, and the second one of
``cpu/known_answer_MODEL_comparison.yaml``. The default method is the first row.

    python -m benchmarks.comparison IMAGENET_RUN KNOWN_ANSWER_RUN
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

import lightning_xai as lx
from benchmarks.markdown import markdown
from benchmarks.race_replay import CONTROLS
from lightning_xai.recommending.race import totals
from lightning_xai.results.headings import heading
from lightning_xai.results.report.evaluations import group_evaluations
from lightning_xai.results.report.formatting import format_cells, number
from lightning_xai.results.report.reading import read_runs
from lightning_xai.results.report.statistics import p_value

#: The default metrics, with their headings.
DEFAULTS = {
    "insertion_minus_deletion": "Insertion − deletion ↑",
    "insertion": "Insertion ↑",
    "infidelity": "Infidelity ↓",
    "region_attribution": "In the box ↑",
}
_SWAPPED = "swapped,swaps=1:insertion_minus_deletion,points=6"
_COST_FACTOR = 5


def cells(run: Path, metric: str) -> pd.Series:
    """Return a metric's means, with the marks of the run's report."""
    table = group_evaluations(read_runs([run])[0])[0].table
    columns, texts = [column for column in table.columns if column.name == metric], {}
    for row in table.rows:
        (text,) = format_cells(table, row, columns)
        mean = number(table.cells[row, columns[0]].estimate.mean, 3)
        texts[row.name] = text._replace(mean=mean, interval="").line("**{}**")
    return pd.Series(texts)


def leads(scores: pd.DataFrame) -> pd.DataFrame:
    """Return the first method's lead over each row of up to five times its cost.

    A positive lead is better, and p is that of a paired t-test, uncorrected.
    """
    first = scores["explainer"].iloc[0]
    table = scores.pivot_table("value", "id", ["metric", "explainer"])
    seconds, found = table["seconds"].median(), []
    for other in seconds.index[seconds <= _COST_FACTOR * seconds[first]].drop(first):
        for metric, title in DEFAULTS.items():
            sign = -1 if title.endswith("↓") else 1
            lead = totals(sign * (table[metric][first] - table[metric][other]).to_numpy())
            found.append((other, metric, lead.mean, p_value(lead)))
    return pd.DataFrame(found, columns=["over", "metric", "lead", "p"])


def main(arguments: Sequence[str] | None = None) -> None:
    """Print the table in Markdown, and then the leads."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", type=Path, nargs=2)
    photos, known = parser.parse_args(arguments).runs
    scores = lx.load_results(photos).scores
    seconds = scores[scores["metric"] == "seconds"].groupby("explainer")["value"].median()
    columns = {title: cells(photos, metric) for metric, title in DEFAULTS.items()}
    columns["Gain over swapped ↑"] = cells(photos, _SWAPPED)
    columns["Known answer ↑"] = cells(known, "region_attribution")
    columns["Seconds"] = seconds.drop(CONTROLS).map("{:.2f}".format)
    table = pd.DataFrame(columns).loc[scores["explainer"].unique()].fillna("")
    rows = [
        {"Method": heading(str(name)) + " control" * (name in CONTROLS), **row}
        for name, row in table.iterrows()
    ]
    print(markdown(rows, "--:"), end="\n\n")
    print(leads(scores).pivot(index="over", columns="metric").round(3).to_string())


if __name__ == "__main__":
    main()
