"""Whether ``recommend`` finds a full table's winner, and with what share of its passes.

Each trial deals a finished evaluation's images as ``recommend`` would with that seed, and races on
the stored scores, with the table's methods and its 21 points. No time limit cuts it short. A method
is tied with the winner if a paired t-test over all images, uncorrected, has p ≥ 0.05.

    python -m benchmarks.race_replay RUN...
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

import lightning_xai as lx
from lightning_xai.recommending.race import EARLY_ENDS, Race, dealt, is_confirmed_early, totals
from lightning_xai.results.report.statistics import ALPHA, p_value

CONTROLS = ["random", "centre", "edges"]
_METRIC = "insertion_minus_deletion"
# Two curves of 21 points, whose ends all methods share.
_PASSES_TO_SCORE = 38


def replay(scores: pd.DataFrame, passes: pd.DataFrame, seed: int) -> dict[str, object]:
    """Return what one trial picks and costs, from two tables of images × methods and controls."""
    methods, (raced, fresh) = scores.drop(columns=CONTROLS), dealt(scores.index, seed)
    race = Race(list(methods.columns), len(raced))
    while not race.is_over:
        ids = raced[race.images :][: race.wanted]
        race.add({name: methods.loc[ids, name].tolist() for name in race.running})
    used = sum(passes.loc[raced[: len(own)], name].sum() for name, own in race.scores.items())
    # Each method is first timed on one image.
    used += passes.loc[raced[0], methods.columns].sum()
    for count in EARLY_ENDS:
        seen = scores.loc[fresh[:count]]
        if is_confirmed_early(seen[race.leader].tolist(), seen[CONTROLS].T.to_numpy()):
            fresh = fresh[:count]
            break
    used += passes.loc[fresh, [race.leader, *CONTROLS]].to_numpy().sum()
    winner = methods.mean().idxmax()
    behind = totals((methods[winner] - methods[race.leader]).to_numpy())
    return {
        "picked": race.leader,
        "is_right": race.leader == winner or p_value(behind) >= ALPHA,
        "share": used / passes.to_numpy().sum(),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    """Print the trials of each evaluation."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", type=Path, nargs="+", help=f"with the metrics {_METRIC} and passes")
    parser.add_argument("--trials", type=int, default=20)
    options = parser.parse_args(arguments)
    for run in options.runs:
        table = lx.load_results(run).scores.pivot_table("value", "id", ["metric", "explainer"])
        scores, passes = table[_METRIC], table["passes"] + _PASSES_TO_SCORE
        trials = pd.DataFrame(replay(scores, passes, seed) for seed in range(options.trials))
        print(
            f"{run.name}: right in {trials['is_right'].sum()} of {len(trials)} trials, with "
            f"{trials['share'].mean():.1%} of the passes (at most {trials['share'].max():.1%}). "
            f"Picked: {trials['picked'].value_counts().to_dict()}"
        )


if __name__ == "__main__":
    main()
