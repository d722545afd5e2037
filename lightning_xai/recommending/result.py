"""What ``recommend`` returns, prints and stores."""

import json
import math
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from lightning_xai.core.errors import counted
from lightning_xai.core.files import atomic_write
from lightning_xai.results.escaping import as_text
from lightning_xai.results.headings import heading
from lightning_xai.results.report.labels import first_few, listed

FORMAT_VERSION = 1
SUMMARY, SCORES = "recommendation.json", "scores.csv"


@dataclass(frozen=True, eq=False)
class Recommendation:
    """The method to use for a model, and the evidence for it.

    Attributes:
        leader: The method that did best in the race, by the name that was given.
        metric: What judged it.
        race: A row for each method that ran: its ``mean`` on the ``images`` that it scored, the
            method that it was ``beaten_by``, if any, and its ``seconds`` for a map. Only methods
            with equally many images can be compared by their means.
        confirmation: On fresh images, a row for the leader and each control: its ``mean``, and the
            leader's ``lead`` over it, with the 95% interval ``low`` to ``high``, ``p``, and
            whether it is ``beaten``.
        left_out: Why each other method did not run.
        scores: Each image's, with the columns ``stage``, ``id``, ``method`` and ``value``.
        is_cut_short: Whether the time ended the race or the confirmation.
    """

    leader: str
    metric: str
    race: pd.DataFrame
    confirmation: pd.DataFrame
    left_out: dict[str, str]
    scores: pd.DataFrame
    is_cut_short: bool

    @property
    def method(self) -> str | None:
        """The leader, if it has beaten every control on fresh images, and otherwise ``None``."""
        return None if self._unbeaten else self.leader

    @property
    def tied(self) -> list[str]:
        """The other methods that were not shown to be worse, from the best mean down."""
        return list(self.race[self.race["beaten_by"].isna()].index.drop(self.leader))

    @property
    def headline(self) -> str:
        """The answer, in a few sentences."""
        name, images = heading(self.leader), self.confirmation.loc[self.leader, "images"]
        fresh, methods = counted(int(images), "fresh image"), counted(len(self.race), "method")
        did_best = f"did best of {methods} on {heading(self.metric)}"
        more = "more minutes" if self.is_cut_short else "more images"
        if unbeaten := [heading(control) for control in self._unbeaten]:
            return (
                f"No method is recommended. {name} {did_best}, but on {fresh} it is not shown to "
                f"beat the control{'s' * (len(unbeaten) > 1)} {listed(unbeaten)}, which ignore"
                f"{'s' * (len(unbeaten) == 1)} the model. Give {more}, or try another metric."
            )
        text = f"Use {name}. It {did_best}, and beat every control on {fresh}."
        if names := [*map(heading, self.tied)]:
            raced = counted(int(self.race.loc[self.leader, "images"]), "image")
            text += (
                f" But the race, on {raced}, could not tell it from {first_few(names)}. For a "
                f"surer choice, give {more}, or name fewer methods."
            )
        return text

    @property
    def _unbeaten(self) -> list[str]:
        controls = self.confirmation.drop(index=self.leader)
        return list(controls.index[~controls["beaten"].astype(bool)])

    def write(self, folder: Path) -> None:
        """Write scores.csv, and then recommendation.json."""
        with atomic_write(folder / SCORES) as stream:
            stream.write(self.scores.map(as_text).to_csv(index=False).encode(errors="replace"))
        tables = {"race": self.race, "confirmation": self.confirmation}
        names = "method", "leader", "tied", "metric", "headline", "left_out"
        contents = {"format_version": FORMAT_VERSION} | {one: getattr(self, one) for one in names}
        contents |= {key: json.loads(one.to_json(orient="index")) for key, one in tables.items()}
        with atomic_write(folder / SUMMARY) as stream:
            stream.write(json.dumps(contents, indent=2).encode())

    def __repr__(self) -> str:
        race = self.race.dropna(axis=1, how="all").fillna({"beaten_by": ""})
        race = race.rename(columns={"beaten_by": "beaten by", "seconds": "seconds a map"})
        lines = []
        for name, row in self.confirmation.iterrows():
            lead = f", behind by {row['lead']:.3f}" if name != self.leader else ""
            lead += "" if math.isnan(row["low"]) else f" [{row['low']:.3f}, {row['high']:.3f}]"
            lines.append(f"  {name}: {row['mean']:z.3f}{lead}")
        parts = [
            textwrap.fill(self.headline, 100),
            f"The race, by {self.metric}:\n{race.to_string(float_format='{:.3f}'.format)}",
            "\n".join(["On fresh images:", *lines]),
            "\n".join(f"Left out: {name}. {reason}" for name, reason in self.left_out.items()),
        ]
        return "\n\n".join(filter(None, parts))
