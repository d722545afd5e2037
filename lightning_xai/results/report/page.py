"""report.html: one page that needs no other file and no network."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import fmean

import pandas as pd
from jinja2 import Template

from lightning_xai.results.pages import html_templates
from lightning_xai.results.report import figures, pictures, trends, wording
from lightning_xai.results.report.conditions import assumptions, conditions
from lightning_xai.results.report.evaluated import Evaluated
from lightning_xai.results.report.evidence import Evidence, weigh_evidence
from lightning_xai.results.report.gains import gain_table
from lightning_xai.results.report.labels import counted, listed, spelled
from lightning_xai.results.report.meanings import meaning
from lightning_xai.results.report.pooling import Pool, described
from lightning_xai.results.report.tables import BEST, Row, Table
from lightning_xai.results.report.training import Study
from lightning_xai.results.report.verdict import LIMITS, Verdict, verdict
from lightning_xai.version import __version__

SIGNATURE = '<meta name="generator" content="lightning_xai report">'


@dataclass(frozen=True)
class Findings:
    """A pool of ``evaluate`` runs, with what it shows of the classifier."""

    pool: Pool
    evidence: Evidence
    verdict: Verdict | None

    @classmethod
    def of(cls, pool: Pool) -> "Findings":
        """Weigh the pool's evidence."""
        evidence = weigh_evidence(pool)
        return cls(pool, evidence, verdict(evidence))

    @cached_property
    def gains(self) -> Table | None:
        """What VAR changes, if the pool has refined methods beside their bases."""
        return gain_table(self.pool)

    @cached_property
    def classifiers(self) -> list[Evaluated]:
        """A run for each set of weights. Images with several objects have no one right class."""
        runs: dict[str, Evaluated] = {}
        for run in sorted(self.pool.runs, key=lambda run: run.mistakes is None):
            if run.accuracy is not None:
                runs.setdefault(run.weights, run)
        return list(runs.values())

    @property
    def accuracy(self) -> float | None:
        """The mean over the classifiers."""
        return fmean(run.accuracy or 0 for run in self.classifiers) if self.classifiers else None

    @property
    def mistakes(self) -> str:
        """A sentence that counts the wrong predictions, if an image has one right class."""
        images = self.pool.table.images
        counts = [f"{round((1 - (run.accuracy or 0)) * images):,}" for run in self.classifiers]
        if not counts:
            return ""
        who = "The model is" if len(counts) == 1 else f"The {len(counts)} models are"
        return f"{who} wrong on {listed(counts)} of {counted(images, 'image')}."

    @property
    def summary(self) -> str:
        """The mistakes and the verdict, in one line."""
        return f"{self.mistakes} {self.verdict.headline if self.verdict else ''}".strip()

    def defects(self, row: Row) -> tuple[int, dict[str, int]]:
        """Return how many maps a method made over all seeds, and how many have each defect."""
        seeds = self.pool.explained(row)
        found = pd.concat([run.defects[run.defects["explainer"] == name] for run, name in seeds])
        return sum(len(run.targets) for run, _ in seeds), found["defect"].value_counts().to_dict()


def as_page(findings: Sequence[Findings], studies: Sequence[Study], left_out: list[str]) -> str:
    """Return the page."""
    return _template().render(findings=findings, studies=studies, left_out=left_out)


@cache
def _template() -> Template:
    templates = html_templates()
    templates.globals.update(BEST=BEST, signature=SIGNATURE, version=__version__)
    templates.globals.update(counted=counted, described=described, spelled=spelled)
    templates.globals.update(figures=figures, pictures=pictures, trends=trends)
    templates.globals.update(LIMITS=LIMITS, assumptions=assumptions, conditions=conditions)
    templates.globals.update(meaning=meaning, wording=wording)
    return templates.get_template("report/templates/page.html")
