"""Running one of our commands, or parsing it if it cannot run here or has run elsewhere."""

import os
from contextlib import redirect_stderr
from io import StringIO
from unittest.mock import patch

from lightning_xai.cli.explain.options import parse_options
from lightning_xai.cli.main import main
from lightning_xai.evaluation.registry import Entry, build_explainers, build_metrics, parse_method
from lightning_xai.experiments.configs import PACKAGED_SWEEPS, option_values, packaged_names
from lightning_xai.experiments.stored_configs import with_stored_config
from lightning_xai.experiments.sweeps.running import trial_arguments
from tests.cli.test_shipped_configs import CONFIGS, EVALUATED, FITTED, parser

# They say where files are, or choose a seed, and leave a recipe as it is.
_INCIDENTAL = ("--data.root", "--run_dir", "--seed_everything", "--out", "--report", "--jobs")
_TESTED = {"fit": FITTED, "evaluate": EVALUATED}


class _StoppedError(Exception):
    """Ends a command early, when the rest has nothing to do with the example."""


def runs_elsewhere(args):
    """Return whether it only runs a packaged config or sweep, as the tests in tests/cli do."""
    words = [part for arg in args if arg != "--" for part in arg.split("=", 1)]
    while options := [at for at, word in enumerate(words) if word in _INCIDENTAL]:
        del words[options[0] : options[0] + 2]
    match words:
        case ["sweep", name]:
            return name in packaged_names(PACKAGED_SWEEPS)
        case ["fit", "--config", "ia.yaml", "--config", overlay]:
            return overlay in FITTED and "model" not in CONFIGS[overlay]
        case [command, "--config", name]:
            return name in _TESTED.get(command, ()) and (
                command == "evaluate" or "model" in CONFIGS[name]
            )
    return False


def run(args):
    """Require success. Of a sweep, only the first trial runs."""

    def first_trial(trials, out, _):
        with patch.dict(os.environ, WANDB_MODE="disabled"):
            run(trial_arguments(trials[0], out))
        raise _StoppedError

    _call(args, "sweep.run_trials", first_trial)


def parse(args):
    """Require that the options, configs, explainers and metrics exist. No data is read."""

    def stop(*_):
        raise _StoppedError

    def first_trial(trials, out, _):
        # The trials of a packaged file are parsed by its own test, without further options.
        if "--" in args or not runs_elsewhere(args):
            parse(trial_arguments(trials[0], out))
        stop()

    command, *options = args
    if command == "sweep":
        _call([command, "--count=1", *options], "sweep.run_trials", first_trial)
    elif command == "report":
        _call(args, "report.write_report", stop)
    elif command == "explain":
        for method in parse_options(options).method:
            if method != "all" and "/" not in method:
                parse_method(method, 1)
    elif option_values(options := with_stored_config(command, options), "--config", "-c"):
        config = parser("evaluate" if command == "evaluate" else "fit").parse(options)
        if command == "evaluate":
            entries = map(Entry.read, config.evaluation.explainers)
            build_explainers([e for e in entries if not (e.config or "/" in e.text)], 0)
            build_metrics(map(Entry.read, config.evaluation.metrics), 0, 224)
    else:
        raise AssertionError("Its config is in a run that is not here. Name one from RUNS.")


def _call(args, name, replacement):
    with patch(f"lightning_xai.cli.{name}", replacement), redirect_stderr(StringIO()) as said:
        try:
            status = main(args)
        except _StoppedError:
            status = 0
        except SystemExit as stop:
            status = stop.code
    assert not status, f"Status {status}: {said.getvalue()[-1000:]}"
