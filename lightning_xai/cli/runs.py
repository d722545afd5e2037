"""The commands that make a run from a config: fit, validate, test, predict and evaluate."""

from collections.abc import Callable, Mapping

from lightning.pytorch.utilities.exceptions import SIGTERMException
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lightning_xai.cli import COMMANDS
from lightning_xai.cli.short_evaluate import USAGE, spelt_out
from lightning_xai.data.splits import SPLITS, Split
from lightning_xai.experiments.console import is_first_rank, quiet_lightning, rank_zero_print
from lightning_xai.experiments.evaluation_config import EvaluationExperiment
from lightning_xai.experiments.experiment import Experiment
from lightning_xai.experiments.signals import (
    INTERRUPTED,
    STOPPED,
    Stopped,
    asked,
    stop_now,
    stopping,
    watch_parent,
)
from lightning_xai.experiments.stored_configs import guarding_imports
from lightning_xai.experiments.trainer import launched_outside, lightning_refusals
from lightning_xai.experiments.training import fit, score
from lightning_xai.results.report import write_report

_SHORT = (
    f"It has a short form: {USAGE}. For that form's options, run: lightning_xai evaluate . --help"
)


def run(name: str, args: list[str]) -> int:
    """Run one of the commands, and return 0, or the status of the signal that stopped it."""
    description = COMMANDS[name]
    if name == "evaluate":
        args, description = spelt_out(args), f"{description} {_SHORT}"

    def work() -> int:
        with guarding_imports(name, args), quiet_lightning(), lightning_refusals():
            if name == "evaluate":
                _evaluate(EvaluationExperiment(name, args, description=description))
            else:
                _fit_or_score(Experiment(name, args, description=description))
        return 0

    return exit_status(work)


def exit_status(work: Callable[[], int]) -> int:
    """Return the status of some work with a Trainer, or that of the signal which stopped it."""
    try:
        with stopping(stop_now):
            watch_parent()
            return work()
    except (Stopped, SIGTERMException, RuntimeError) as error:
        # A signal to the whole job also ends the loaders' workers and the other ranks.
        if isinstance(error, RuntimeError) and not asked.is_set():
            raise
        rank_zero_print("Stopped by a signal.")
        # Lightning kills the first rank as soon as one that it has started fails.
        return STOPPED if is_first_rank() or launched_outside() else 0
    except SystemExit as stop:
        # Lightning turns Ctrl-C into status 1.
        return (
            INTERRUPTED if isinstance(stop.__context__, KeyboardInterrupt) else int(stop.code or 0)
        )


def _fit_or_score(experiment: Experiment) -> None:
    finished = fit(experiment) if experiment.name == "fit" else score(experiment)
    if not is_first_rank():
        return
    summary = finished.read_summary()
    used: dict[str, tuple[Split, ...]] = {"fit": SPLITS, "validate": ("val",)}
    sizes = [
        _size(experiment, split, summary["data"][split]["images"])
        for split in used.get(experiment.name, ("test",))
    ]
    print(f"Images: {', '.join(sizes)}.")
    if summary["metrics"]:
        print_metrics(summary["metrics"])
    if caveat := summary.get("caveat"):
        print(caveat)
    if (page := finished.folder / "report.html").is_file():
        print(f"Its page is {page}")
    print(f"Finished: {finished.folder}", flush=True)


def _size(experiment: Experiment, split: Split, images: int) -> str:
    """Say how large a split is, where it comes from, and how much of it the trainer reads."""
    is_drawn = split != "train" and not len(experiment.datamodule.catalogue().given.get(split, ()))
    remarks = ["held out at random"] * is_drawn
    loop = "predict" if experiment.name == "predict" else split
    limit = experiment.config.trainer[f"limit_{loop}_batches"]
    if isinstance(limit, int):
        remarks.append(f"at most {limit:,} {'batch' if limit == 1 else 'batches'} used")
    elif limit is not None and limit < 1:
        remarks.append(f"{100 * limit:g}% used")
    return f"{images:,} {split}" + f" ({', '.join(remarks)})" * bool(remarks)


def _evaluate(experiment: EvaluationExperiment) -> None:
    evaluation = experiment.evaluate()
    if not is_first_rank():
        return
    folder = evaluation.run.folder
    print(write_report([folder], folder))
    print(f"Finished. Open {folder / 'report.html'}", flush=True)


def print_metrics(metrics: Mapping[str, float | None]) -> None:
    """Print a closing table, with a column for each control."""
    rows: dict[str, dict[str, str]] = {}
    for name, value in metrics.items():
        split, *control, metric = name.split("/") if "/" in name else ("", name)
        is_count = "images" in metric and not metric.startswith(("mae_", "rmse_", "r2_"))
        cell = "" if value is None else f"{value:.0f}" if is_count else f"{value:.4f}"
        rows.setdefault(f"{split}/{metric}".lstrip("/"), {})["/".join(control)] = cell
    controls = sorted({control for row in rows.values() for control in row} - {""})
    table = Table("metric")
    for title in ("value", *(f"{control} control" for control in controls)):
        table.add_column(Text(title), justify="right")
    for name, row in sorted(rows.items()):
        table.add_row(Text(name), *(row.get(column, "") for column in ("", *controls)))
    Console().print(table)
