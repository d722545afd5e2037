"""Packages that import each of their names on first use.

Lightning, torchmetrics, pandas and matplotlib take seconds to import, and most work needs only
some of them. So a package states its exports as imports under ``if TYPE_CHECKING:``, where type
checkers and editors see them, and calls :func:`lazy_exports` in the ``else`` branch.
"""

import ast
import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def lazy_exports(name: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return ``__getattr__`` and ``__dir__`` for the package of this name."""
    package = sys.modules[name]
    blocks = (n for n in ast.parse(inspect.getsource(package)).body if isinstance(n, ast.If))
    imports = (node for block in blocks for node in block.body if isinstance(node, ast.ImportFrom))
    modules = {alias.name: str(node.module) for node in imports for alias in node.names}

    def get(export: str) -> Any:
        if export not in modules:
            if not export.startswith("_") and find_spec(f"{name}.{export}"):  # As in lx.metrics.
                return import_module(f"{name}.{export}")
            raise AttributeError(f"module {name!r} has no attribute {export!r}")
        value = getattr(import_module(modules[export]), export)
        setattr(package, export, value)
        return value

    return get, lambda: sorted({*vars(package), *modules})


def import_exports(*packages: ModuleType) -> None:
    """Import all that these packages export, so that their classes can be found by name."""
    for package in packages:
        for export in getattr(package, "__all__", ()):
            getattr(package, export)
