"""The entry point. It answers ``--help`` before importing torch, which takes seconds."""

import codecs
import ctypes
import difflib
import errno
import io
import os
import platform
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from lightning_xai.cli import COMMANDS
from lightning_xai.version import __version__

# Each is a function of that name, in a module of that name.
_OWN_MODULES = ("audit", "demo", "explain", "export", "recommend", "report", "sweep")

_HELP = """\
usage: lightning_xai COMMAND [options]

Train, run and score explanations of image classifiers.

commands:
{commands}

examples:
  lightning_xai demo
  lightning_xai fit --config ia.yaml
  lightning_xai fit --config ea.yaml --config data/pets.yaml --data.root ~/data
  lightning_xai evaluate --config evaluate.yaml --evaluation.explainers+=rise
  lightning_xai evaluate labels.csv --model my_module:load_network --out scores
  lightning_xai audit my-images/ --model resnet50.a1_in1k --out audit
  lightning_xai recommend my-images/ --model resnet50.a1_in1k --minutes 10 --out choice
  lightning_xai sweep smoke.yaml --out runs/smoke
  lightning_xai explain photos/ --model resnet50.a1_in1k --method var:gradcam --out maps

'lightning_xai COMMAND --help' lists a command's options.
"""

_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM)
_PATH_ERRORS = (errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG)
# One character for another, so that a table's columns stay in line.
_PLAIN = str.maketrans("↑↓−–×·’“”", '^v--x.\'""')
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_MIB = 2**20


def main(args: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for bad input, 130 or 143 when it is stopped."""
    _print_in_any_encoding()
    command, *options = (sys.argv[1:] if args is None else args) or [""]
    if command == "--version":
        print(f"lightning_xai {__version__}")
        return 0
    if command in ("", "-h", "--help"):
        commands = "\n".join(f"  {name:<11}{text}" for name, text in COMMANDS.items())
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


def keep_freed_memory() -> None:
    """Stop glibc from handing feature maps back to the system, which zeroes them for every pass.

    It holds for the whole process, so only the commands call it. A user's own tuning comes first.
    """
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if tuned or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    for size in (32 * _MIB, 256 * _MIB):  # Older versions refuse the second.
        mallopt(_MMAP_THRESHOLD, size)
    mallopt(_TRIM_THRESHOLD, 1024 * _MIB)


def _run(command: str, options: list[str]) -> int:
    from lightning_xai.core import InputError

    keep_freed_memory()
    try:
        if command in _OWN_MODULES:
            return getattr(import_module(f"lightning_xai.cli.{command}"), command)(options)
        from lightning_xai.cli.runs import run

        return run(command, options)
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
