"""Finding a class by name, with and without trust."""

import importlib
import inspect
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import TypeVar

from lightning_xai.core import CheckpointError, InputError
from lightning_xai.lazy import import_exports
from lightning_xai.methods.untrusted import building_from_file

T = TypeVar("T")

#: Set while a command starts from a stored config, to a JSON list of the only modules and classes
#: that it may import. The processes of earlier stages inherit it.
VOUCHED_VARIABLE = "LIGHTNING_XAI_VOUCHED"


def class_path(cls: type) -> str:
    """Return the name under which a checkpoint stores a class: short for ours, full for others."""
    ours = cls.__module__.startswith("lightning_xai.")
    return cls.__name__ if ours else f"{cls.__module__}.{cls.__qualname__}"


def import_modules(names: list[str]) -> None:
    """Import the modules that the user trusts."""
    for name in names:
        try:
            importlib.import_module(name)
        except (ImportError, ValueError, TypeError) as error:
            raise InputError(
                f"Cannot import {name!r} ({error}). Install it, or put it on PYTHONPATH."
            ) from error


def import_subclass(path: str, base: type[T]) -> type[T]:
    """Import a subclass of ``base`` that the user has named, or find one that a file has."""
    trusted = [] if building_from_file() else json.loads(os.environ.get(VOUCHED_VARIABLE, "null"))
    if trusted is not None and not any(f"{path}.".startswith(f"{one}.") for one in trusted):
        return loaded_subclass(path, base)
    module, _, name = path.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import {path!r} ({error}). Give package.module.Class, with the package "
            "installed or on PYTHONPATH."
        ) from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{path} is not a subclass of {base.__name__}. Make it one.")
    return found


def loaded_subclass(path: str, base: type[T]) -> type[T]:
    """Return a subclass of ``base`` that a file has named. Nothing is imported."""
    classes = list(descendants(base))
    named = loaded(str(path))
    for cls in classes:
        # Another library's subclass of a base of its own may do anything with its arguments.
        extends_ours = any(parent.__module__.startswith("lightning_xai.") for parent in cls.__mro__)
        if extends_ours and (cls is named if named else class_path(cls) == path):
            return cls
    module = str(path).rpartition(".")[0]
    remedy = (
        f"If you trust it, pass --imports {module}, or import that module before loading."
        if module
        else "It may come from a newer release: upgrade lightning_xai."
    )
    raise CheckpointError(
        f"The run needs the {base.__name__} {path!r}, which is not loaded, and a stored run never "
        f"imports code. {remedy}"
    )


def loaded(path: str) -> object:
    """Return what ``module.name`` is, if that module is loaded. Lazy attributes stay unloaded."""
    module, _, name = path.rpartition(".")
    return vars(sys.modules.get(module) or object).get(name)


def constructor_arguments(cls: type) -> dict[str, inspect.Parameter]:
    """Return a constructor's named arguments, with those that it passes on to its parents'."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__[:-1]:
        if "__init__" not in vars(base):
            continue
        _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        found = {parameter.name: parameter for parameter in named} | found
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            break
    return found


def descendants(base: type[T]) -> Iterator[type[T]]:
    """Yield every subclass of ``base`` that is loaded, or that our package of ``base`` exports."""
    if package := re.match(r"lightning_xai\.\w+", base.__module__):
        import_exports(sys.modules[package[0]])
    for cls in base.__subclasses__():
        yield cls
        yield from descendants(cls)
