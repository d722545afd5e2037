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
from benchmarks.race_replay import CONTROLS
from lightning_xai.recommending.race import totals
from lightning_xai.results.headings import heading
from lightning_xai.results.report.statistics import ALPHA, p_value

#: The default metrics, with their headings.
DEFAULTS = {
    "insertion_minus_deletion": "Insertion − deletion ↑",
    "insertion": "Insertion ↑",
    "infidelity": "Infidelity ↓",
    "region_attribution": "In the box ↑",
}
_SWAPPED = "swapped,swaps=1:insertion_minus_deletion,points=6"
_COST_FACTOR = 5


def cells(table: pd.DataFrame, metric: str) -> pd.Series:
    """Return a metric's means from a report's table.csv, with the report's marks."""
    rows = table[table["metric"] == metric].set_index("method")
    sign, plain = 1 if rows["higher_is_better"].all() else -1, ~rows["control"]
    beats = [
        (sign * rows[f"vs_{c}_difference"] > 0) & (rows[f"vs_{c}_p"] < ALPHA) for c in CONTROLS
    ]
    is_tied = rows["best"].any() & ~rows["best"] & (rows["vs_best_p"] >= ALPHA)
    texts = rows["mean"].map("{:z.3f}".format).str.replace("-", "−")
    texts = texts.mask(rows["best"], "**" + texts + "**").mask(plain & is_tied, texts + "†")
    return texts.mask(plain & ~pd.concat(beats, axis=1).all(axis=1), texts + "‡")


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
    runs = parser.parse_args(arguments).runs
    photos, known = (pd.read_csv(run / "table.csv") for run in runs)
    scores = lx.load_results(runs[0]).scores
    seconds = scores[scores["metric"] == "seconds"].groupby("explainer")["value"].median()
    columns = {title: cells(photos, metric) for metric, title in DEFAULTS.items()}
    columns["Gain over swapped ↑"] = cells(photos, _SWAPPED)
    columns["Known answer ↑"] = cells(known, "region_attribution")
    columns["Seconds"] = seconds.drop(CONTROLS).map("{:.2f}".format)
    table = pd.DataFrame(columns).loc[scores["explainer"].unique()].fillna("")
    lines = [["Method", *table.columns], ["---", *["--:"] * len(columns)]]
    lines += [[heading(str(name)), *row] for name, row in table.iterrows()]
    print(*(f"| {' | '.join(line)} |" for line in lines), "", sep="\n")
    print(leads(scores).pivot(index="over", columns="metric").round(3).to_string())


if __name__ == "__main__":
    main()
