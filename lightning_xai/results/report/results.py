"""The scores of finished runs, and their report."""

import io
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import pandas as pd

from lightning_xai.core import InputError
from lightning_xai.core.files import atomic_write
from lightning_xai.results.headings import Captions
from lightning_xai.results.report import renderers
from lightning_xai.results.report.evaluations import group_evaluations
from lightning_xai.results.report.figures import examples_figure
from lightning_xai.results.report.reading import read_runs
from lightning_xai.results.report.runs import EvaluationRun, FinishedRun
from lightning_xai.results.report.training import group_trainings
from lightning_xai.results.report.training_runs import TrainingRun
from lightning_xai.results.run import Run
from lightning_xai.viz.paper import save_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FolderPath = str | os.PathLike[str]


class Results:
    """The scores of one or more finished runs. A notebook shows them as a table.

    ``lightning_xai.evaluate`` and ``lightning_xai.load_results`` return one. It holds everything
    in memory, so the folders may be moved or deleted afterwards.

    Attributes:
        runs: The folders that were read.
        left_out: Each folder that could not be used, with the reason.
        notes: What was not pooled, such as a repeated seed.
        caveats: For each method whose maps cannot be trusted, the reason.
        conclusions: For each table, what it shows in a sentence or two.
        verdicts: For each classifier, how often it is wrong and where its attribution falls.
    """

    def __init__(self, runs: Sequence[FinishedRun], left_out: Sequence[str] = ()) -> None:
        evaluations = group_evaluations([run for run in runs if isinstance(run, EvaluationRun)])
        trainings = group_trainings([run for run in runs if isinstance(run, TrainingRun)])
        self._groups = groups = [*evaluations, *trainings]
        self._evaluations = [group.runs[0] for group in evaluations]
        self._score_files = {str(run.folder): run.score_file for run in runs if run.score_file}
        self.runs, self.left_out = [run.folder for run in runs], list(left_out)
        self.notes = [note for group in groups for note in group.notes]
        self.caveats = [f"{g.table.title}: {text}" for g in groups for text in g.table.caveats]
        self.conclusions = [f"{g.table.title}: {g.conclusion}" for g in groups if g.conclusion]
        self.verdicts = [f"{g.table.title}: {g.summary}" for g in evaluations if g.summary]

    @classmethod
    def load(cls, folders: FolderPath | Sequence[FolderPath]) -> Self:
        """Read one run, a list of runs, or every run below a folder, as ``load_results`` does."""
        given = [folders] if isinstance(folders, str | os.PathLike) else folders
        return cls(*read_runs([Path(folder).expanduser() for folder in given]))

    @cached_property
    def table(self) -> pd.DataFrame:
        """The mean scores, with a row for each explainer and a column for each metric.

        Runs that differ only in their seeds are averaged. If some runs cannot be compared, such as
        those on other images, the index has an outer level with the titles of the report's tables.
        """
        means = {group.table.title: group.table.means() for group in self._groups}
        return pd.concat(means, names=["table"]) if len(means) > 1 else next(iter(means.values()))

    @cached_property
    def scores(self) -> pd.DataFrame:
        """Every single score, as in scores.parquet. Several runs add a column ``run``."""
        frames = {run: pd.read_parquet(io.BytesIO(file)) for run, file in self._score_files.items()}
        if not frames:
            return pd.DataFrame(columns=["id", "explainer", "target", "metric", "value"])
        if len(self.runs) > 1:
            frames = {run: frame.assign(run=run) for run, frame in frames.items()}
        return pd.concat(frames.values(), ignore_index=True)

    def report(
        self, folder: FolderPath, caption: str | None = None, label: str | None = None
    ) -> Path:
        """Write report.html, table.csv, table.tex and table.md, and return the path of the page.

        Args:
            folder: Where the files go. An earlier report there is replaced, and nothing else.
            caption: For table.tex, as :meth:`latex` takes it.
            label: Likewise.

        Raises:
            InputError: If another file has one of those names, or the folder is another run's.
        """
        out = Path(folder).expanduser()
        renderers.require_free(out)
        if Run(out).summary.is_file() and out.resolve() not in map(Path.resolve, self.runs):
            raise InputError(f"{out} is another run's folder. Put the report in another folder.")
        for name, text in renderers.as_files(self._groups, self.left_out, caption, label).items():
            with atomic_write(out / name) as stream:
                stream.write(text.encode(errors="replace"))  # A folder's name need not be Unicode.
        return out / "report.html"

    def latex(
        self,
        caption: str | None = None,
        label: str | None = None,
        names: Mapping[str, str] | None = None,
    ) -> str:
        r"""Return the tables of table.tex, with your own words. They need booktabs and graphicx.

        Args:
            caption: Plain text in place of the title. The key to the marks follows it.
            label: For ``\ref``, such as ``"tab:pets"``. Further tables add ``-2`` and so on.
            names: What to print for any of the methods and metrics, by their names in ``table``.
        """
        return renderers.as_latex(renderers.tables_of(self._groups), caption, label, names)

    def figure(
        self,
        path: FolderPath | None = None,
        images: str | Sequence[str] | None = None,
        methods: str | Sequence[str] = (),
        *,
        captions: Captions = None,
        names: Mapping[str, str] | None = None,
        width: float = 6.5,
    ) -> "Figure":
        """Draw some of an evaluation's examples for a paper, as ``Explanations.figure`` does.

        Of several seeds, the first is drawn.

        Args:
            path: A .pdf, .png or .svg file to write.
            images: The ids of any of the report's examples. By default, the four typical ones.
            methods: Which to draw. By default, all but the controls.
            captions: A text for each row, or a dict from ids to texts. By default, the target.
            names: What to print above any of the methods.
            width: The most that the figure may take, in inches.
        """
        if len(self._evaluations) != 1:
            raise InputError(
                f"These results have {len(self._evaluations)} tables of evaluations, and a figure "
                "shows one. Load a single evaluation."
            )
        figure = examples_figure(self._evaluations[0], images, methods, captions, names, width)
        if path is not None:
            save_figure(figure, Path(path))
        return figure

    def __repr__(self) -> str:
        tables = [renderers.as_plain_text(group.table) for group in self._groups]
        left_out = [f"Left out: {reason}" for reason in self.left_out]
        sentences = [*self.conclusions, *self.caveats, *self.notes, *self.verdicts, *left_out]
        return "\n\n".join([*tables, *sentences])

    def _repr_html_(self) -> str:
        return renderers.as_html(self._groups, self.left_out, "notebook.html")


def write_report(
    folders: FolderPath | Sequence[FolderPath],
    out: FolderPath,
    caption: str | None = None,
    label: str | None = None,
) -> Results:
    """Read the runs in or below these folders, write their report to ``out``, and return them."""
    renderers.require_free(Path(out).expanduser())  # Before the slow part.
    results = Results.load(folders)
    results.report(out, caption, label)
    return results
