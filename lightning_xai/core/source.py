"""Telling whether the code of a user's class has changed.

What is hashed is the code that is loaded, and not its file. So a class in a notebook has a hash,
a file that was edited but not imported again cannot mislead, and comments and docstrings do not
count. Another minor version of Python compiles to other code, and so counts as a change.
"""

import dis
import hashlib
import inspect
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from lightning_xai.core.seeding import hash_tensors

# A run records their versions, and an upgrade of one does not make it another run.
_LIBRARIES = {
    *sys.stdlib_module_names,
    *("lightning", "lightning_xai", "pytorch_lightning", "torchmetrics"),
    *("numpy", "timm", "torch", "torchvision", "transformers"),
}
_MUTATORS = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
_CONSTRUCTORS = ("__init__", "__post_init__")
#: The attributes that every ``nn.Module`` has.
INHERITED = vars(nn.Module()).keys()
#: Returns what stands for a library's object or module, or ``None`` if its name is enough.
Opener: TypeAlias = Callable[[Any], Any]


def source_hash(subject: Any, opener: Opener | None = None) -> str | None:
    """Return a name for a user's class or function, or ``None`` if it belongs to a library.

    It covers the parents, and the user's functions, classes and constants that the code names.
    Counters and caches, which the code itself changes, are left out.
    """
    return None if _package_of(subject) in _LIBRARIES else value_hash(subject, opener=opener)


def value_hash(value: Any, state: Iterable[str] = (), opener: Opener | None = None) -> str:
    """Return a name for any value and the user's code in it, without attributes that are state."""
    first = _Walk(_package_of(value), set(state), opener)
    first.spelt(value)
    text = repr(_Walk(first.package, first.written, opener).spelt(value))
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def is_own_code(subject: Any) -> bool:
    """Return whether a function or a callable object comes from no library or installed package."""
    while isinstance(subject, partial):
        subject = subject.func
    return _Walk("", set())._is_users(getattr(subject, "__module__", None) or "builtins")


def state_names(cls: type) -> set[str]:
    """Name the attributes that a user's network changes as it runs, such as counters and caches."""
    methods = (
        method
        for parent in cls.__mro__
        if parent.__module__.partition(".")[0] not in _LIBRARIES
        for name, method in vars(parent).items()
        if isinstance(method, FunctionType) and ("forward" in name or "hook" in name)
    )
    codes = (code for method in methods for code in _nested(inspect.unwrap(method).__code__))
    return {name for code in codes for name in _written(code)}


class _Walk:
    """Spells out a value, and all of the user's that it refers to.

    Args:
        package: It counts as the user's even where it is installed like a library.
        written: Names whose values are state. The walk adds those that it finds.
        opener: Asked first about each object, and about each module that a function imports.
    """

    def __init__(self, package: str, written: set[str], opener: Opener | None = None) -> None:
        self.package, self.written = package, written
        self._opener = opener or (lambda _: None)
        self._seen: dict[int, Any] = {}

    def spelt(self, value: Any) -> Any:
        match value:
            case None | bool() | int() | float() | str() | bytes() | torch.dtype() | slice():
                return repr(value)
            case complex() | range():
                return repr(value)
            case re.Pattern():
                return self.spelt((value.pattern, value.flags))
            case Enum():
                return [value.name, self.spelt(value.value)]
            case PurePath():  # Moving a folder changes no code.
                return value.name
            case tuple():
                return [self.spelt(item) for item in value]
            case set() | frozenset():
                return sorted(map(self._apart, value))
            case CodeType():
                steps = (step for step in dis.get_instructions(value) if step.opname != "NOP")
                return [(step.opname, self.spelt(_argument(step, value))) for step in steps]
            case Tensor():
                return hash_tensors(value).hex()
            case np.ndarray() | np.generic():
                return self.spelt(value.tolist())
        if id(value) in self._seen:
            return "again"
        self._seen[id(value)] = value
        if (inside := self._opener(value)) is not None:
            return self.spelt(inside)
        return self._followed(value)

    def _apart(self, item: Any) -> str:
        """Spell out a set's item as if it came first, since each process has its own order."""
        walk = _Walk(self.package, self.written, self._opener)
        walk._seen = dict(self._seen)
        return repr(walk.spelt(item))

    def _followed(self, value: Any) -> Any:
        match value:
            case list():
                return [self.spelt(item) for item in value]
            case dict():
                return [self.spelt(pair) for pair in value.items()]
            case type() if self._is_users(value.__module__):
                own = {k: v for k, v in vars(value).items() if callable(v) or k[:2] != "__"}
                return [self.spelt(value.__bases__), self._named(own)]
            case FunctionType() if self._is_users(value.__globals__.get("__name__", "")):
                return self._function(value)
            case MethodType() if not isinstance(value.__self__, nn.Module):
                return self.spelt((value.__func__, value.__self__))
            case staticmethod() | classmethod() | MethodType():
                return self.spelt(value.__func__)
            case property():
                return self.spelt(value.fget)
            case cached_property():
                return self.spelt(value.func)
            case partial():
                return self.spelt((value.func, value.args, value.keywords))
            case nn.Module():
                own_layers = (m for m in value.modules() if self._is_users(type(m).__module__))
                whole = self.spelt((type(value), repr(value), dict(value.state_dict())))
                return [whole, *map(self._object, own_layers)]
            case type() | ModuleType():
                return value.__name__
        if callable(value) and (wrapped := getattr(value, "__wrapped__", None)):
            return self.spelt(wrapped)
        home = type(value).__module__
        plain = isinstance(value, Namespace | SimpleNamespace) or "torchvision.transforms" in home
        if plain or self._is_users(home):
            return self._object(value)
        return value.__name__ if inspect.isroutine(value) else type(value).__name__

    def _object(self, value: Any) -> Any:
        slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
        held = {name: getattr(value, name, None) for name in slots if name[:2] != "__"}
        held |= getattr(value, "__dict__", {})
        if isinstance(value, nn.Module):
            held = {name: inner for name, inner in held.items() if name not in INHERITED}
        return [self.spelt(type(value)), self._named(held)]

    def _function(self, function: FunctionType) -> Any:
        codes = list(_nested(function.__code__))
        steps = [step for code in codes for step in dis.get_instructions(code)]
        self.written.update(*map(_written, codes))
        names = {name for code in codes for name in code.co_names}
        used = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        scope = {name: function.__globals__[name] for name in used & function.__globals__.keys()}
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            with suppress(ValueError):  # It has not been assigned yet.
                scope[name] = cell.cell_contents
        scopes, entered = [scope], set()
        for outer in scopes:
            for _, module in sorted(outer.items()):
                if isinstance(module, ModuleType) and self._is_users(module.__name__):
                    if module not in entered:
                        scopes.append({k: v for k, v in vars(module).items() if k in names})
                    entered.add(module)
        imports = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
        libraries = filter(None, (self._opener(ModuleType(name)) for name in imports))
        return [
            self.spelt((function.__code__, function.__defaults__, function.__kwdefaults__)),
            [*map(self._named, scopes)],
            [
                file.read_bytes()
                for file in map(_file_of, imports)
                if file and not _is_installed(file)
            ],
            *map(self.spelt, libraries),
        ]

    def _named(self, values: dict[str, Any]) -> list[Any]:
        names = sorted(k for k, v in values.items() if callable(v) or k not in self.written)
        return [(name, self.spelt(values[name])) for name in names]

    def _is_users(self, module: str) -> bool:
        package = module.partition(".")[0]
        if package in _LIBRARIES:
            return False
        file = getattr(sys.modules.get(module), "__file__", None)
        return package == self.package or not (file and _is_installed(Path(file)))


def _package_of(subject: Any) -> str:
    return str(getattr(subject, "__module__", "builtins")).partition(".")[0]


def _argument(step: dis.Instruction, code: CodeType) -> Any:
    # Python 3.11 does not look up the names of a call's keywords.
    return code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _written(code: CodeType) -> Iterator[str]:
    """Yield the names that the code assigns to, or whose list or dict it changes.

    Its local variables are not among them, nor is what a constructor puts into its own object.
    """

    def start(step: dis.Instruction) -> object:
        return step.positions and (step.positions.lineno, step.positions.col_offset)

    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    made = code.co_varnames[:1] if code.co_name in _CONSTRUCTORS else ()
    indexed = {start(step) for step in steps if step.opname == "STORE_SUBSCR"}
    for before, step, following in zip(steps, steps[1:], steps[2:], strict=False):
        # From Python 3.13, one step may load two variables.
        owner = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
        if step.opname.endswith("_ATTR") and made and owner == made:
            continue
        if step.opname.endswith("_DEREF") and step.argval not in code.co_freevars:
            continue
        stores = step.opname in ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL")
        called = following.opname in ("LOAD_METHOD", "LOAD_ATTR") and following.argval in _MUTATORS
        loads = step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
        if stores or (loads and (called or start(step) in indexed)):
            yield step.argval


def _file_of(module: str) -> Path | None:
    """Return the file of a module that a function imports when it runs."""
    if module.partition(".")[0] in _LIBRARIES:
        return None
    try:
        spec = find_spec(module)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin) if spec and spec.origin and spec.has_location else None


def _is_installed(file: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
