"""An explainer or a metric as the user gave it: a text, an entry of a config, or an object."""

import argparse
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from torch import nn

from lightning_xai.core import Explainer, InputError
from lightning_xai.core.configs import split_entry
from lightning_xai.core.files import is_config
from lightning_xai.evaluation.names import instance_name

T = TypeVar("T")
#: Explainers or metrics: one text, object or function, a list of them, or a dict that names them.
Given: TypeAlias = str | Path | T | Callable[..., Any] | Iterable[Any] | Mapping[str, Any]


@dataclass(frozen=True)
class Entry:
    """One explainer or metric, as the user gave it.

    Attributes:
        text: A name, class path, run folder or config, perhaps with options after commas.
        name: Its name in the table, if the user gave one.
        init_args: Options in the form that configs have.
        instance: The object or the function, if the user gave one. ``text`` is then its name.
    """

    text: str
    name: str | None = None
    init_args: dict[str, Any] | None = None
    instance: Any = None

    @classmethod
    def read(cls, item: Any) -> "Entry":
        """Read a text, an object, ``{NAME: either}``, or ``class_path`` with its ``init_args``."""
        if isinstance(item, argparse.Namespace):
            item = item.as_dict()
        match item:
            case Entry():
                return item
            case Explainer() | nn.Module():
                return cls(instance_name(item), instance=item)
            case Path():
                return cls(str(item))
            case str() if re.match(r"\s*\w+=", item):
                raise InputError(
                    f"The entry {item!r} is an option with no name before it. In a list in "
                    'brackets, put a name with options in quotes: "ig,steps=32".'
                )
            case str():
                return cls(item.strip())
            case {"class_path": str(path), **rest} if rest.keys() <= {"init_args", "name"}:
                name, options = rest.get("name"), rest.get("init_args") or {}
                if options and re.search(r",\w+=[^:]*$", path):
                    raise InputError(
                        f"The entry {path!r} has options after its name and in init_args. Give "
                        "them all in one place."
                    )
                if isinstance(options, dict):
                    return cls(path, None if name is None else str(name), options)
            case dict() if len(item) == 1:
                ((name, value),) = item.items()
                if isinstance(value, str | Path) or callable(value):
                    return replace(cls.read(value), name=str(name))
            case type():
                raise InputError(f"{item.__name__} is a class. Give an object: {item.__name__}().")
            case _ if callable(item):
                return cls(instance_name(item), instance=item)
        raise InputError(
            f"Cannot read the entry {item!r}. Give a name such as gradcam, 'My name: gradcam', or "
            "class_path with init_args and name. In Python, an object or a function also works."
        )

    def stored(self) -> str | dict[str, Any]:
        """Return what :meth:`read` reads as this entry."""
        if self.init_args is not None:
            return {"name": self.name, "class_path": self.text, "init_args": self.init_args}
        return self.text if self.name is None else {self.name: self.text}

    @property
    def config(self) -> str | None:
        """The config that must be trained first, if this names one."""
        source = split_entry(self.text)[1]
        return source if is_config(source) else None

    def trained_as(self, checkpoint: str) -> "Entry":
        """Return the entry with its config replaced by the checkpoint that it gave."""
        return replace(self, text=self.text.replace(str(self.config), checkpoint, 1))

    def title(self, base: str) -> str:
        """Return its name in the table, where ``base`` stands for the text."""
        options = "".join(f",{name}={value}" for name, value in (self.init_args or {}).items())
        return self.name or base + options


def read_entries(given: "Given[Any] | None") -> list[Entry]:
    """Read one text or object, a list of them, or a dict that names them.

    Example:
        >>> from lightning_xai.explainers import GradCAM
        >>> [entry.title(entry.text) for entry in read_entries(["ig", GradCAM()])]
        ['ig', 'gradcam']
        >>> read_entries({"Few steps": "ig,steps=4"})[0].stored()
        {'Few steps': 'ig,steps=4'}
    """
    if given is None:
        return []
    if isinstance(given, Mapping) and "class_path" not in given:
        return [Entry.read({name: value}) for name, value in given.items()]
    if isinstance(given, str | Mapping | nn.Module) or not isinstance(given, Iterable):
        return [Entry.read(given)]
    return [Entry.read(item) for item in given]
