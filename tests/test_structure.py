"""The package has no import cycles between files, and keeps no results in global variables."""

import ast
import graphlib
import importlib
import re
import weakref
from collections.abc import MutableMapping, MutableSequence, MutableSet
from contextvars import ContextVar
from pathlib import Path

import pytest

import lightning_xai

ROOT = Path(lightning_xai.__file__).parent
SOURCES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): (
        path.read_text(encoding="utf-8")
    )
    for path in ROOT.rglob("*.py")
}
# They hold no result. Each is set only within a ``with`` block: while a stored run is rebuilt, and
# while altered copies are explained.
ALLOWED = {"lightning_xai.core.unused._STORED", "lightning_xai.core.seeding._SEEDS"}
CONTAINERS = (MutableMapping, MutableSequence, MutableSet, weakref.WeakSet)
EMPTY = re.compile(
    r"\{\}|\[\]|[\w.]*(dict|list|set|Dict|Set|Dictionary|Counter)\(\)|defaultdict\(.*"
)


def import_graph(sources):
    """Return the files that each file imports: at its top, in a function or for type checkers."""
    imports = {
        name: [node for node in ast.walk(ast.parse(text)) if "Import" in type(node).__name__]
        for name, text in sources.items()
    }
    graph = {name: set() for name in sources}
    for name, nodes in imports.items():
        for node in nodes:
            for alias in node.names:
                module = getattr(node, "module", alias.name)
                inner = f"{module}.{alias.name}"
                graph[name] |= {inner if inner in sources else module} & sources.keys()
    return graph


def caches_in(name, namespace):
    """Yield what could fill up as a program runs. A table of constants is full from the start."""
    for key, value in namespace.items():
        value = getattr(value, "__func__", value)
        if key.startswith("__"):
            continue
        if isinstance(value, type):
            if value.__module__ == name and not issubclass(value, tuple):
                own = {k: v for k, v in vars(value).items() if not k.endswith("_")}
                yield from caches_in(f"{name}.{key}", own)
        elif hasattr(value, "cache_info"):
            if value.__module__.startswith("lightning_xai"):
                yield f"{name}.{key}"
        elif isinstance(value, ContextVar) or (isinstance(value, CONTAINERS) and not value):
            yield f"{name}.{key}"


def starts_empty(text):
    """Return the module's variables that start as empty containers, or that functions rebind."""
    tree = ast.parse(text)
    found = [node.names[0] for node in ast.walk(tree) if isinstance(node, ast.Global)]
    assigned = (node for node in tree.body if isinstance(node, ast.Assign | ast.AnnAssign))
    found += [ast.unparse(n) for n in assigned if n.value and EMPTY.fullmatch(ast.unparse(n.value))]
    return found


def test_no_file_imports_itself_through_others():
    graph = import_graph(SOURCES)
    assert "lightning_xai.core.errors" in graph["lightning_xai.core.files"]
    assert set(graphlib.TopologicalSorter(graph).static_order()) == SOURCES.keys()


def test_a_cycle_through_a_function_would_be_found():
    graph = import_graph({"p.a": "from p import b", "p.b": "def f():\n import p.a", "p": ""})
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()


def test_no_module_or_class_holds_a_cache():
    found = set()
    for name, text in SOURCES.items():
        if not name.endswith("__main__"):
            found |= {*caches_in(name, vars(importlib.import_module(name))), *starts_empty(text)}
    assert found == ALLOWED


@pytest.mark.parametrize(
    "text",
    [
        "import functools\n@functools.cache\ndef f(): ...",
        "import functools\nclass A:\n @staticmethod\n @functools.lru_cache(2)\n def f(): ...",
        "class A:\n known = {}",
        "import contextvars\nopened = contextvars.ContextVar('opened')",
        "known = {}\nknown[1] = 2",
        "last = None\ndef f():\n global last",
    ],
)
def test_each_kind_of_global_cache_would_be_found(text):
    namespace = {"__name__": "lightning_xai.new"}
    exec(text, namespace)
    assert [*caches_in("lightning_xai.new", namespace), *starts_empty(text)]
