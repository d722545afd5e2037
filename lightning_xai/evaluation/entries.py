"""From the entries of ``explainers`` and ``metrics`` to the rows and columns of the table."""

import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from jsonargparse import Namespace
from torchmetrics import Metric

from lightning_xai import metrics
from lightning_xai.core import Explainer, InputError, near_names
from lightning_xai.evaluation.options import CLASS_PATH, spelling, split_options, typed_options
from lightning_xai.evaluation.registry import parse_method
from lightning_xai.explainers.var import base_method
from lightning_xai.methods import Learned
from lightning_xai.methods.class_paths import import_subclass
from lightning_xai.metrics.patches import PatchMetric

T = TypeVar("T")

_CONFIG = re.compile(r"(var(?:,[^:]*)?:)?(.+?\.ya?ml)(,.*)?", re.IGNORECASE)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.replace("IoU", "Iou")).lower()


METRICS: dict[str, type[Metric]] = {
    _snake_case(name): cls
    for name, cls in inspect.getmembers(metrics, inspect.isclass)
    if issubclass(cls, metrics.ImageMetric) and not inspect.isabstract(cls)
}


@dataclass(frozen=True)
class Entry:
    """One item of a list in the config.

    Attributes:
        text: A name, class path, run folder or config, perhaps with options after commas.
        name: Its name in the table, if the user gave one.
        init_args: Options in the form that configs have.
    """

    text: str
    name: str | None = None
    init_args: dict[str, Any] | None = None

    @classmethod
    def read(cls, item: Any) -> "Entry":
        """Read ``TEXT``, ``{NAME: TEXT}`` or ``{class_path: ..., init_args: ..., name: ...}``."""
        item = item.as_dict() if isinstance(item, Namespace) else item
        match item:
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
            case dict() if len(item) == 1 and isinstance(text := next(iter(item.values())), str):
                return cls(text.strip(), str(next(iter(item))))
        raise InputError(
            f"Cannot read the entry {item!r}. Give a name such as gradcam, 'My name: gradcam', or "
            "class_path with init_args and name."
        )

    def stored(self) -> str | dict[str, Any]:
        """Return what :meth:`read` reads as this entry."""
        if self.init_args is not None:
            return {"name": self.name, "class_path": self.text, "init_args": self.init_args}
        return self.text if self.name is None else {self.name: self.text}

    @property
    def config(self) -> str | None:
        """The config that must be trained first, if this names one."""
        found = _CONFIG.fullmatch(self.text)
        return found[2] if found else None

    def trained_as(self, checkpoint: str) -> "Entry":
        """Return the entry with its config replaced by the checkpoint that it gave."""
        return replace(self, text=self.text.replace(str(self.config), checkpoint, 1))

    def title(self, base: str) -> str:
        """Return its name in the table, where ``base`` stands for the text."""
        options = "".join(f",{name}={value}" for name, value in (self.init_args or {}).items())
        return self.name or base + options


def build_explainers(entries: Iterable[Entry], seed: int) -> dict[str, Explainer]:
    """Return the rows."""
    rows = []
    for entry in entries:
        choice = parse_method(entry.text, seed=seed, init_args=entry.init_args)
        base, inner = entry.text, base_method(choice.explainer)
        if isinstance(inner, Learned):
            base = base.replace(str(inner.source), type(inner.method).__name__.lower(), 1)
        rows.append((entry.title(_without_modules(base)), choice.explainer))
    return _distinct("explainers", rows)


def build_metrics(entries: Iterable[Entry], seed: int, image_size: int) -> dict[str, Metric]:
    """Return the columns. A title shows the patch size that these images give an open one."""
    columns = []
    for entry in entries:
        name, *options = split_options(entry.text)
        cls = _metric_class(name)
        metric = cls(**typed_options(cls, entry.init_args or options, {"seed": seed}))
        text = _without_modules(entry.text)
        if isinstance(metric, PatchMetric):
            metric = metric.for_images(image_size)
            # Pooled maps are also rescaled, so these are not the scores that fit reports.
            if "patch_size" not in str(entry):
                text += f",patch_size={metric.patch_size}"
        columns.append((entry.title(text), metric))
    return _distinct("metrics", columns)


def _metric_class(name: str) -> type[Metric]:
    for known, cls in METRICS.items():
        if spelling(known) == spelling(name):
            return cls
    if CLASS_PATH.fullmatch(name):
        return import_subclass(name, Metric)
    raise InputError(
        f"There is no metric called {name!r}.{near_names(name, METRICS)} The metrics are: "
        f"{', '.join(METRICS)}."
    )


def _without_modules(text: str) -> str:
    return re.sub(r"(^|:)(?:[A-Za-z_]\w*\.)+(?=[A-Z]\w*(,|$))", r"\1", text)


def _distinct(key: str, named: list[tuple[str, T]]) -> dict[str, T]:
    table: dict[str, T] = {}
    for name, value in named:
        if table.setdefault(name, value) is not value:
            raise InputError(
                f"Two of the {key} are called {name!r}. Leave one out, or name it, as in "
                f"'- Another name: {name}'."
            )
    return table
