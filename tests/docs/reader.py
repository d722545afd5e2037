"""Following a page from top to bottom, in one folder, as a reader would."""

import os
import re
import shlex
import sys
import traceback
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import yaml

from lightning_xai.cli.main import COMMANDS, main
from tests.docs.examples import ROOT, examples
from tests.docs.home import STAND_INS, fetch_runs, link_files

# They say where files are, and leave a config as it is.
_PLACES = ("--data.root", "--out", "--report")


def failures(page, home):
    """Try each example of a page's text, and return each that fails, with the reason."""
    link_files(home)
    names = {"__name__": "__main__"}
    errors = []
    for example in examples(page):
        for pattern, stand_in in STAND_INS.items():
            example = replace(example, text=re.sub(pattern, stand_in, example.text))
        try:
            if example.file:
                Path(example.file).write_text(example.text)
            match example.language:
                case "sh":
                    _shell(example, home)
                case "python":
                    fetch_runs(example.text, home)
                    exec(compile(example.text, "example", "exec"), names)
                case "yaml":
                    _config(example, page, home)
                case other:
                    raise AssertionError(f"Label the block sh, python or yaml, not {other!r}.")
        except Exception:
            errors.append((example, traceback.format_exc(-2)))
    for path in Path().glob("*.py"):
        sys.modules.pop(path.stem, None)
    return errors


def runs_elsewhere(args):
    """Return whether it only runs a packaged config or sweep. Each of those has its own test."""
    words = [part for arg in args if arg != "--" for part in arg.split("=", 1)]
    while places := [at for at, word in enumerate(words) if word in _PLACES]:
        del words[places[0] : places[0] + 2]
    match words:
        case ["demo"]:
            return True
        case ["sweep", name]:
            return (ROOT / "sweeps" / name).is_file()
        case ["fit" | "evaluate" as command, "--config", name]:
            path = ROOT / "configs" / name
            key = "model" if command == "fit" else "evaluation"
            return path.is_file() and key in yaml.safe_load(path.read_text("utf-8"))
    return False


def _shell(example, home):
    words, variables = example.words, {}
    while words and re.match(r"[A-Z_]+=", words[0]):
        variables.update([words.pop(0).split("=", 1)])
    if example.needs:
        # Ours may follow a launcher, such as torchrun or docker.
        starts = [at + 1 for at, word in enumerate(words[:-1]) if word == "lightning_xai"]
        args = next((words[at:] for at in starts if words[at] in COMMANDS), None)
        if args is None:
            return
        if args[0] in ("fit", "evaluate"):
            args.append("--print_config")
    else:
        assert words[:1] == ["lightning_xai"], "No test can run this. Add '# Needs: ...'."
        args = words[1:]
    path = [str(Path(variables["PYTHONPATH"]).resolve())] if "PYTHONPATH" in variables else []
    if not runs_elsewhere([arg for arg in args if arg != "--print_config"]):
        with patch.dict(os.environ, variables), patch.object(sys, "path", path + sys.path):
            _run(args, home)


def _config(example, page, home):
    fetch_runs(example.text, home)
    if example.file and re.search(rf"(--config|sweep)[ =]{example.file}", page):
        return  # That command runs it.
    Path("example.yaml").write_text(example.text)
    keys = yaml.safe_load(example.text)
    if "parameters" in keys:
        # A sweep starts a process for each trial. The first trial is enough, and runs in this one.
        plan = _run(["sweep", "example.yaml", "--count=1", "--dry_run"], home)
        _run(shlex.split(plan.splitlines()[-1])[1:], home)
    elif "evaluation" in keys:
        classifier = "resnet18.a1_in1k"
        given = (
            [] if "classifier" in keys["evaluation"] else ["--evaluation.classifier", classifier]
        )
        _run(["evaluate", "--config=example.yaml", *given], home)
    else:
        _run(["fit", "--config=ia.yaml", "--config=example.yaml"], home)


def _run(args, home):
    """Run one of our commands, require success, and return what it printed."""
    fetch_runs(" ".join(args), home)
    with redirect_stdout(StringIO()) as printed, redirect_stderr(StringIO()) as errors:
        try:
            status = main(args)
        except SystemExit as stop:
            status = stop.code
    assert not status, f"Status {status}: {errors.getvalue()[-1000:]}"
    return printed.getvalue()
