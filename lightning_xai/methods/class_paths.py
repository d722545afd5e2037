"""Finding a class by name, with and without trust."""

import importlib
import inspect
from collections.abc import Iterator
from typing import TypeVar

from lightning_xai.core import CheckpointError, InputError

T = TypeVar("T")


def class_path(cls: type) -> str:
    """Return the name under which a checkpoint stores a class: short for ours, full for others."""
    ours = cls.__module__.startswith("lightning_xai.")
    return cls.__name__ if ours else f"{cls.__module__}.{cls.__qualname__}"


def import_modules(names: list[str]) -> None:
    """Import the modules that the user vouches for."""
    for name in names:
        try:
            importlib.import_module(name)
        except (ImportError, ValueError, TypeError) as error:
            raise InputError(
                f"Cannot import {name!r} ({error}). Install it, or put it on PYTHONPATH."
            ) from error


def import_subclass(path: str, base: type[T]) -> type[T]:
    """Import a subclass of ``base`` that the user has named."""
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
    for cls in descendants(base):
        if class_path(cls) == path:
            return cls
    module = str(path).rpartition(".")[0]
    remedy = (
        f"If you trust it, pass --imports {module}, or import that module before loading."
        if module
        else "It may come from a newer release: upgrade lightning_xai."
    )
    raise CheckpointError(
        f"The checkpoint needs the {base.__name__} {path!r}, which is not loaded, and a checkpoint "
        f"never imports code. {remedy}"
    )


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
    """Yield every subclass of ``base`` that is loaded."""
    for cls in base.__subclasses__():
        yield cls
        yield from descendants(cls)
