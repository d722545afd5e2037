"""Finding a class or a function by name, with and without trust."""

import importlib
import inspect
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from lightning_xai.core import CheckpointError, InputError
from lightning_xai.lazy import import_exports
from lightning_xai.methods.untrusted import building_from_file, not_from_file
from lightning_xai.models.loading.factories import find_function, import_own, is_factory

T = TypeVar("T")

#: Set while a command starts from a stored config, to a JSON list of the only modules and classes
#: that it may import. The processes of earlier stages inherit it.
VOUCHED_VARIABLE = "LIGHTNING_XAI_VOUCHED"
# A JSON list of the modules, factories and files that the user has named for this call. A stored
# run may name these too. Processes that the call starts inherit it.
_TRUSTED_VARIABLE = "LIGHTNING_XAI_TRUSTED"


def class_path(cls: type) -> str:
    """Return the name under which a checkpoint stores a class: short for ours, full for others."""
    ours = cls.__module__.startswith("lightning_xai.")
    return cls.__name__ if ours else f"{cls.__module__}.{cls.__qualname__}"


def import_modules(names: list[str]) -> None:
    """Import the modules that the user trusts."""
    for name in names:
        import_own(name)


def is_stored() -> bool:
    """Return whether names now come from a run's config or checkpoint, and not from the user."""
    return building_from_file() or VOUCHED_VARIABLE in os.environ


@contextmanager
def trusting(
    sources: Iterable[object], trust_code: bool = False, modules: Iterable[str] = ()
) -> Iterator[None]:
    """Let stored runs use the code that the user has named. Stored names add nothing.

    Args:
        sources: Models. Those that are factories are trusted.
        trust_code: Whether those that are files are trusted too.
        modules: Those whose functions may be called.
    """
    names = _trusted()
    if not is_stored():
        texts = [str(source) for source in sources if isinstance(source, str | Path)]
        names += [*modules, *filter(is_factory, texts), *map(_file, texts if trust_code else ())]
    with _variable(_TRUSTED_VARIABLE, json.dumps(names)):
        yield


@contextmanager
def running_own_code() -> Iterator[None]:
    """Mark a trusted factory. What it names is the user's word, even while a run is loaded."""
    with not_from_file(), _variable(VOUCHED_VARIABLE, None):
        yield


def may_run_file(source: str | Path, trust_code: bool) -> bool:
    """Return whether the user, and not a stored run, has said that this file may run code."""
    return (trust_code and not is_stored()) or _file(str(source)) in _trusted()


def require_trusted_function(path: str) -> None:
    """Refuse ``module:function`` from a stored run, unless the user has named it or its module.

    That the module is loaded is not enough, since a function may do anything when it is called.
    """
    module, _, name = path.partition(":")
    trusted = _trusted()
    # With a dot, the name could lead to any module that a trusted one imports.
    is_inside = "." not in name and any(f"{module}.".startswith(f"{one}.") for one in trusted)
    if is_stored() and not (is_inside or path in trusted):
        raise CheckpointError(
            f"The run names the function {path}, and a stored run never imports code. If you trust "
            f"it, pass --imports {module}. In Python, give {path!r} as the model or the classifier."
        )


def import_function(path: str) -> Callable[..., Any]:
    """Return the function that ``package.module:function`` names, without calling it."""
    require_trusted_function(path)
    return find_function(path)


def _trusted() -> list[str]:
    return json.loads(os.environ.get(_TRUSTED_VARIABLE, "[]"))


def _file(source: str) -> str:
    # Unlike pathlib, os.path does not raise on a name that is too long.
    return os.path.realpath(os.path.expanduser(source))  # noqa: PTH111


@contextmanager
def _variable(name: str, value: str | None) -> Iterator[None]:
    before = os.environ.pop(name, None)
    os.environ.update({} if value is None else {name: value})
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if before is None else {name: before})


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
