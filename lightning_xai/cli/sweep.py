"""The options of ``sweep``, and its report."""

import argparse
import shlex
import sys
from pathlib import Path

from lightning_xai.cli import COMMANDS
from lightning_xai.cli.plain_parser import PlainParser
from lightning_xai.cli.report import report
from lightning_xai.core import InputError, require_positive
from lightning_xai.core.errors import counted
from lightning_xai.experiments.configs import PACKAGED_SWEEPS, find_sweep, packaged_names
from lightning_xai.experiments.sweeps.running import (
    default_folder,
    device_slots,
    is_finished,
    placed,
    reuse_scores,
    run_trials,
    trial_arguments,
    with_stages,
)
from lightning_xai.experiments.sweeps.trials import SweepFile
from lightning_xai.experiments.trainer import launched_outside


def sweep(args: list[str]) -> int:
    """Run the command. The status is 1 if any trial failed."""
    split = args.index("--") if "--" in args else len(args)
    options = _parse(args[:split])
    path = find_sweep(options.file)
    file = SweepFile.read(path)
    trials = file.trials(args[split + 1 :], options.count, options.seed)
    out = (options.out or default_folder(path)).expanduser()
    pages = (options.report or out).expanduser()
    for folder, what in ((out, "sweep"), (pages, "report")):
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file. Give a folder for the {what}.")
    if launched_outside():
        raise InputError("A sweep starts its own processes. Launch it as a single task.")
    slots = [file.variables | slot for slot in device_slots(options.jobs)]
    trials = placed(trials, out)
    pending = [trial for trial in trials if not is_finished(trial, out)]
    done = len(trials) - len(pending)
    skipped = f" Skipping {done} already finished." if done else ""
    print(f"{path} has {counted(len(trials), 'trial')}, in {out}.{skipped}")
    if file.stops_early:
        print("early_terminate needs W&B's server. Here, every trial runs to its end.")
    if options.dry_run:
        for trial in pending:
            print(shlex.join(["lightning_xai", *trial_arguments(trial, out)]))
        return 0
    for trial in pending:
        reuse_scores(trial, out)
    try:
        run_trials(pending, out, slots)
    except SystemExit as stop:
        return int(stop.code or 0)

    finished = [out / trial.name for trial in trials if is_finished(trial, out)]
    if finished:
        folders = (str(folder.absolute()) for folder in with_stages(finished, out))
        report([*folders, f"--out={pages}"])
    if failed := len(trials) - len(finished):
        print(
            f"lightning_xai: {failed} of {counted(len(trials), 'trial')} failed. The logs are in "
            f"{out / 'logs'}, and the same command tries them again.",
            file=sys.stderr,
        )
    return 1 if failed else 0


def _parse(args: list[str]) -> argparse.Namespace:
    parser = PlainParser(
        prog="lightning_xai sweep",
        usage="%(prog)s FILE [--out DIR] [options] [-- options for every trial]",
        description=COMMANDS["sweep"],
        epilog=f"Packaged sweeps: {', '.join(packaged_names(PACKAGED_SWEEPS))}.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("file", metavar="FILE", help="A W&B sweep file, or the name of a packaged one.")
    add("--out", type=Path, metavar="DIR", help="Its folder. By default, one in runs.")
    add("--report", type=Path, metavar="DIR", help="The report's folder. By default, --out.")
    add("--jobs", type=int, help="Trials at once. By default one for each GPU, or else one.")
    add("--count", type=int, help="The most trials, in place of the file's run_cap.")
    add("--seed", type=int, default=0, help="Chooses the trials of a random sweep.")
    add("--dry_run", action="store_true", help="Print each unfinished trial's command, and stop.")
    for word in args:
        if word.startswith(("--data.", "--model.", "--trainer.", "--evaluation.", "--config")):
            raise InputError(f"{word} is an option of the trials. Put it last, after ' -- '.")
    options = parser.parse_args(args)
    require_positive(**{k: n for k in ("jobs", "count") if (n := getattr(options, k)) is not None})
    return options
