"""Following a page from top to bottom, in one folder, as a reader would."""

import ast
import os
import re
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
import yaml

from lightning_xai.cli.main import COMMANDS
from tests.docs import commands
from tests.docs.belongings import STAND_INS, fetch_runs, link_files
from tests.docs.examples import examples


def failures(page, home):
    """Try each example of a page's text, and return each that fails, with the reason."""
    link_files(home)
    names = {"__name__": "__main__", "images": torch.rand(2, 3, 32, 32)}
    errors = []
    for example in examples(page):
        for pattern, stand_in in STAND_INS.items():
            example = replace(example, text=re.sub(pattern, stand_in, example.text))
        try:
            fetch_runs(example.text, home)
            if example.file:
                Path(example.file).write_text(example.text)
            match example.language:
                case "sh":
                    _shell(example)
                case "python":
                    _python(example, names)
                case "yaml":
                    _config(example, page)
                case other:
                    raise AssertionError(f"Label the block sh, python or yaml, not {other!r}.")
        except Exception:
            errors.append((example, traceback.format_exc(-2)))
    for path in Path().glob("*.py"):
        sys.modules.pop(path.stem, None)
    return errors


def _shell(example):
    words, variables = example.words, {}
    while words and re.match(r"[A-Z_]+=", words[0]):
        variables.update([words.pop(0).split("=", 1)])
    words = words[2:] if words[:3] == ["python", "-m", "lightning_xai"] else words
    if example.needs:
        # Ours may follow a launcher, such as torchrun or docker.
        for at in range(1, len(words)):
            if words[at - 1] == "lightning_xai" and (words[at] in COMMANDS or at == 1):
                commands.parse(words[at:])
        return
    assert words[:1] == ["lightning_xai"], "No test can run this. Add '# Needs: ...'."
    path = [str(Path(variables["PYTHONPATH"]).resolve())] if "PYTHONPATH" in variables else []
    with patch.dict(os.environ, variables), patch.object(sys, "path", path + sys.path):
        (commands.parse if commands.runs_elsewhere(words[1:]) else commands.run)(words[1:])


def _python(example, names):
    tree = ast.parse(example.text)
    if example.needs:
        tree.body = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    exec(compile(tree, "example", "exec"), names)


def _config(example, page):
    if example.file and re.search(rf"(--config|sweep)[ =]{example.file}", page):
        return  # That command runs it.
    Path("example.yaml").write_text(example.text)
    keys = yaml.safe_load(example.text)
    (commands.parse if example.needs else commands.run)(_command_for(keys))


def _command_for(keys):
    """Return the command that runs ``example.yaml``, with what a part of a config leaves out."""
    if "parameters" in keys:
        return ["sweep", "example.yaml"]
    if "evaluation" not in keys:
        return ["fit", *["--config=ia.yaml"] * ("model" not in keys), "--config=example.yaml"]
    rest = []
    if "data" not in keys:
        rest = ["--config=evaluate.yaml"]
    elif "model" not in keys:
        rest = ["--evaluation.classifier=resnet18.a1_in1k"]
    return ["evaluate", *rest, "--config=example.yaml"]
