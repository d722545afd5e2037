"""The user's own code: a function that returns their network, named as ``package.module:name``."""

import importlib
import inspect
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from lightning_xai.core.checks import first_line
from lightning_xai.core.errors import InputError, near_names

_NAME = r"[^\W\d]\w*(\.[^\W\d]\w*)*"
_FACTORY = re.compile(rf"(?!(hf_hub|torchvision):){_NAME}:{_NAME}")
_FILE = re.compile(r"\.(bin|ckpt|onnx|pkl|pt|pt2|pth|safetensors|tar|ya?ml)$", re.IGNORECASE)
_SCRIPT = re.compile(r"(.*[/\\])?([^/\\]+)\.py(?::(\w+))?")
# Their functions build a network with random weights.
_BUILDERS = {"timm": "{}", "torchvision": "torchvision:{}"}
_PACKAGE = Path(__file__).parents[2]


def is_factory(source: object) -> bool:
    r"""Return whether a source names a function, and not a file or a published model.

    Example:
        >>> [is_factory(one) for one in ("nets.mine:load", r"C:\runs\best", "hf-hub:timm/resnet18")]
        [True, False, False]
    """
    if not (isinstance(source, str) and _FACTORY.fullmatch(source)):
        return False
    is_path = os.path.splitdrive(source)[0] or _FILE.search(source) or os.path.lexists(source)
    return not (is_path or _SCRIPT.fullmatch(source))


def refuse_script(source: str | Path) -> None:
    """Refuse the path of a Python file as a model, and say how to name its function."""
    if found := _SCRIPT.fullmatch(str(source)):
        place = f", with {found[1]} as the working folder or on PYTHONPATH" if found[1] else ""
        raise InputError(
            f"{source} names a Python file. Name its module and the function that returns the "
            f"network, as in {found[2]}:{found[3] or 'load_network'}{place}."
        )


def call_factory(source: str) -> nn.Module | ExportedProgram:
    """Return what a factory returns.

    Whatever it draws from torch's generator is the same in every call and every process.
    """
    module, _, name = source.partition(":")
    if (builder := _BUILDERS.get(module.partition(".")[0])) is not None:
        raise InputError(
            f"{source} would have random weights. For the pretrained ones, give "
            f"{builder.format(name)}. For your own, name a function that loads them."
        )
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(0)
        function = find_function(source)
        _require_no_arguments(function, source)
        # The first import may have drawn numbers, and later ones do not.
        torch.default_generator.manual_seed(0)
        with working_folder(), blaming_user(f"{source} failed."):
            network = function()
    if not isinstance(network, nn.Module | ExportedProgram):
        found = "None" if network is None else f"a {type(network).__name__}"
        raise InputError(
            f"{source} returned {found}. End it with 'return network', where that is an nn.Module "
            "with its weights loaded, or a Classifier from load_classifier."
        )
    return network


def import_own(name: str) -> ModuleType:
    """Import a module that the user has named. The working folder is searched first."""
    with working_folder(), blaming_user(f"Cannot import {name!r}."):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    raise InputError(
        f"Cannot import {name!r}: there is no such module in the working folder, {Path.cwd()}, or "
        f"among the installed ones.{near_names(name, (path.stem for path in Path().glob('*.py')))} "
        "Run the command beside its file, install it, or put it on PYTHONPATH."
    )


@contextmanager
def working_folder() -> Iterator[None]:
    """Import from the working folder first, as ``python script.py`` does from a script's.

    If anything comes from there, the folder stays last on the path: for imports inside functions,
    and for spawned processes.
    """
    folder, before = str(Path.cwd()), set(sys.modules)
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        if folder in sys.path:
            sys.path.remove(folder)
        packages = {name.partition(".")[0] for name in sys.modules.keys() - before}
        is_used = any(Path(name).is_dir() or Path(f"{name}.py").is_file() for name in packages)
        if is_used and folder not in sys.path:
            sys.path.append(folder)


@contextmanager
def blaming_user(failure: str) -> Iterator[None]:
    """Report an error of the user's code as bad input, with the last of their own lines."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except (Exception, SystemExit) as error:
        frames = list(traceback.extract_tb(error.__traceback__))
        frames = [f for f in frames if f.filename[0] != "<" or f.filename.startswith("<ipython")]
        frames = [f for f in frames if not Path(f.filename).is_relative_to(_PACKAGE)]
        # The first frame is contextlib's, and the factory's own may lie in an installed package.
        own = [f for f in frames if not _is_library(f.filename)] or [
            f for f in frames if not f.filename.startswith(sysconfig.get_path("stdlib"))
        ][:1]
        lines = [] if isinstance(error, SyntaxError) else traceback.format_list(own[-1:])
        summary = "".join(traceback.format_exception_only(error)).rstrip().splitlines()
        if isinstance(error, SystemExit):
            summary.append('Put a script\'s own work under if __name__ == "__main__":.')
        shown = [line[:300] for line in [*"".join(lines).splitlines(), *summary[:6]]]
        raise InputError("\n".join([failure, *shown])) from error


def _is_library(file: str) -> bool:
    installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return installed or file.startswith(sysconfig.get_path("stdlib"))


def find_function(source: str) -> Any:
    """Import the function that ``package.module:function`` names."""
    path, _, name = source.partition(":")
    module = import_own(path)
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            own = [
                key
                for key, value in vars(found).items()
                if inspect.isfunction(value) and value.__module__ == module.__name__
            ]
            hint = near_names(part, own) or (f" It has: {', '.join(own[:8])}." if own else "")
            raise InputError(
                f"{getattr(module, '__file__', None) or module.__name__} has no function {name!r}."
                f"{hint} Give one that it defines."
            )
        found = getattr(found, part)
    if isinstance(found, nn.Module) or not callable(found):
        raise InputError(
            f"{source} is a {type(found).__name__}, and not a function. Define a function that "
            "returns it, and name that."
        )
    return found


def _require_no_arguments(function: Any, source: str) -> None:
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise InputError(
            f"{source} is called without arguments, and cannot be: {first_line(error)} Give its "
            "arguments defaults, or name a function that calls it."
        ) from None
    except ValueError:  # A compiled function may have no signature.
        pass
