"""The entry point. It answers ``--help`` before importing torch, which takes seconds."""

import codecs
import difflib
import errno
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from lightning_xai.version import __version__

COMMANDS = {
    "fit": "Train a method, and its earlier stage if needed; then test the best checkpoint.",
    "validate": "Score a trained run on the validation split.",
    "test": "Score a trained run on the test split.",
    "predict": "Write a trained run's predictions and maps for the test split.",
    "evaluate": "Score explainers by metrics, training what that needs; then write a report.",
    "sweep": "Run a W&B sweep file on this machine, with no account; then write a report.",
    "report": "Write a page and tables that compare finished runs.",
    "explain": "Draw heatmaps for image files, with any model and method.",
}

# Each is a function of that name, in a module of that name.
_OWN_MODULES = ("explain", "report", "sweep")

_HELP = """\
usage: lightning_xai COMMAND [options]

Train, run and score explanations of image classifiers.

commands:
{commands}

examples:
  lightning_xai fit --config ia.yaml
  lightning_xai fit --config ea.yaml --config data/pets.yaml --data.root ~/data
  lightning_xai evaluate --config evaluate.yaml --evaluation.explainers+=rise
  lightning_xai sweep smoke.yaml --out runs/smoke
  lightning_xai explain photos/ --model resnet50.a1_in1k --method var:gradcam --out maps

'lightning_xai COMMAND --help' lists a command's options.
"""

_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM)
_PATH_ERRORS = (errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG)
# One character for another, so that a table's columns stay in line.
_PLAIN = str.maketrans("↑↓−–×·’“”", '^v--x.\'""')


def main(args: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for bad input, 130 or 143 when it is stopped."""
    _print_in_any_encoding()
    command, *options = (sys.argv[1:] if args is None else args) or [""]
    if command == "--version":
        print(f"lightning_xai {__version__}")
        return 0
    if command in ("", "-h", "--help"):
        commands = "\n".join(f"  {name:<10}{text}" for name, text in COMMANDS.items())
        print(_HELP.format(commands=commands), end="", file=sys.stdout if command else sys.stderr)
        return 0 if command else 2
    if command not in COMMANDS:
        close = difflib.get_close_matches(command, COMMANDS, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Give one of: {', '.join(COMMANDS)}."
        return _refuse(f"There is no command {command!r}. {hint}")
    try:
        return _run(command, options)
    except KeyboardInterrupt:
        return 130


def _print_in_any_encoding() -> None:
    """Let no character end a command. On Windows, output to a pipe or a file is in cp1252."""

    def plain(error: Any) -> tuple[str, int]:
        text = error.object[error.start : error.end].translate(_PLAIN)
        return text.encode("ascii", "backslashreplace").decode(), error.end

    codecs.register_error("lightning_xai", plain)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="lightning_xai")


def _run(command: str, options: list[str]) -> int:
    from lightning_xai.cli.allocator import keep_freed_memory
    from lightning_xai.core import InputError

    keep_freed_memory()
    try:
        if command in _OWN_MODULES:
            return getattr(import_module(f"lightning_xai.cli.{command}"), command)(options)
        from lightning_xai.experiments.stored_configs import guarding_imports

        with guarding_imports(command, options):
            if command == "evaluate":
                from lightning_xai.experiments.evaluation import evaluate

                return evaluate(options)
            from lightning_xai.experiments.training import run_trainer

            return run_trainer(command, options)
    except InputError as error:
        return _refuse(str(error))
    except OSError as error:
        if error.errno not in _STORAGE_ERRORS + _PATH_ERRORS:
            raise
        return _refuse(
            f"{error.strerror}{f': {error.filename}' if error.filename else ''}. Files already "
            "written are whole. Use a folder that is writable and has room."
        )


def _refuse(message: str) -> int:
    print(f"lightning_xai: error: {message}", file=sys.stderr)
    return 2
