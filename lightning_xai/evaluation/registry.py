"""The names of explainers and metrics, and the one parser of them.

To add a training-free method, name its class in ``EXPLAINERS``. A metric needs no line here: each
one that ``lightning_xai.metrics`` exports is known by its class's name in snake case.
"""

import argparse
import inspect
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from torch import nn

from lightning_xai import explainers
from lightning_xai.core import Classifier, Explainer, InputError, UnsupportedModelError, near_names
from lightning_xai.core.configs import split_entry
from lightning_xai.core.files import is_config
from lightning_xai.core.runner import frozen_eval
from lightning_xai.evaluation.options import CLASS_PATH, spelling, split_options, typed_options
from lightning_xai.explainers.var import base_method
from lightning_xai.methods.class_paths import (
    constructor_arguments,
    import_subclass,
    loaded,
    loaded_subclass,
)

if TYPE_CHECKING:
    from torchmetrics import Metric

    from lightning_xai.methods import Learned

T = TypeVar("T")
#: Explainers or metrics: one text or object, a list of them, or a dict that names them.
Given: TypeAlias = str | Path | T | Iterable[str | Path | T | Any] | Mapping[str, str | Path | T]

EXPLAINERS: dict[str, type[Explainer]] = {
    "gradcam": explainers.GradCAM,
    "gradcam++": explainers.GradCAMPlusPlus,
    "saliency": explainers.Saliency,
    "ixg": explainers.InputXGradient,
    "ig": explainers.IntegratedGradients,
    "gradshap": explainers.GradientSHAP,
    "gbp": explainers.GuidedBackprop,
    "guidedgradcam": explainers.GuidedGradCAM,
    "lrp": explainers.LRP,
    "occlusion": explainers.Occlusion,
    "rise": explainers.RISE,
    "rollout": explainers.Rollout,
    "gradrollout": explainers.GradRollout,
    "generic": explainers.GenericRelevance,
    "tlrp": explainers.TransformerLRP,
    "tattn": explainers.TransitionAttention,
    "biattn": explainers.BidirectionalAttention,
    "inflow": explainers.InFlow,
    "attngrad": explainers.AttentionGradient,
    "attngradcam": explainers.AttentionGradCAM,
    "libra": explainers.LibraFullGrad,
    "tis": explainers.TIS,
    "random": explainers.Random,
    "centre": explainers.Centre,
    "edges": explainers.Edges,
}
SPELLINGS = EXPLAINERS | {cls.__name__.lower(): cls for cls in EXPLAINERS.values()}
SPELLINGS |= {"gradcampp": explainers.GradCAMPlusPlus, "center": explainers.Centre}
_DEFAULTS = ("inflow", "libra", "gradcam", "ig")


def metric_classes() -> dict[str, type["Metric"]]:
    """Return the metrics by name. Their import is slow, so it waits until they are needed."""
    from lightning_xai import metrics

    return {
        re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.replace("IoU", "Iou")).lower(): cls
        for name, cls in inspect.getmembers(metrics, inspect.isclass)
        if issubclass(cls, metrics.ImageMetric) and not inspect.isabstract(cls)
    }


class NamedExplainer(NamedTuple):
    """An explainer, with its name in file names and its title on the page."""

    name: str
    title: str
    explainer: Explainer


@dataclass(frozen=True)
class Entry:
    """One explainer or metric, as the user gave it.

    Attributes:
        text: A name, class path, run folder or config, perhaps with options after commas.
        name: Its name in the table, if the user gave one.
        init_args: Options in the form that configs have.
        instance: The object, if the user gave one. ``text`` is then the name of its class.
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
                return cls(_instance_name(item), instance=item)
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
                if isinstance(value, str | Path | Explainer | nn.Module):
                    return replace(cls.read(value), name=str(name))
            case FunctionType():
                raise InputError(
                    f"{item.__name__} is a function. Give a name as a text, such as 'gradcam' or "
                    "'deletion', or an object of an Explainer or of a metric's class."
                )
            case type():
                raise InputError(f"{item.__name__} is a class. Give an object: {item.__name__}().")
        raise InputError(
            f"Cannot read the entry {item!r}. Give a name such as gradcam, 'My name: gradcam', or "
            "class_path with init_args and name. In Python, an object also works."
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
        >>> [entry.title(entry.text) for entry in read_entries(["ig", explainers.GradCAM()])]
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


def build_explainer(entry: Entry, seed: int | None = None) -> NamedExplainer:
    """Return an entry's explainer. An object is used as it is, with its own seed."""
    if entry.instance is None:
        method = parse_method(entry.text, seed=seed, init_args=entry.init_args)
        return method._replace(title=entry.title(method.title))
    if not isinstance(entry.instance, Explainer):
        raise InputError(
            f"{type(entry.instance).__name__} is not an Explainer. Give a name such as gradcam, a "
            "run folder, or an object of a subclass of Explainer."
        )
    return NamedExplainer(entry.text.lower(), entry.title(entry.text), entry.instance)


def build_explainers(given: Given[Explainer], seed: int) -> dict[str, Explainer]:
    """Return the rows of an evaluation, by their titles."""
    rows = []
    for entry in read_entries(given):
        explainer, text = build_explainer(entry, seed).explainer, entry.text
        if entry.instance is None and (learned := as_learned(base_method(explainer))):
            text = text.replace(str(learned.source), _instance_name(learned), 1)
        rows.append((entry.title(_without_modules(text)), explainer))
    return by_title("explainers", rows)


def build_metrics(given: "Given[Metric]", seed: int, image_size: int) -> dict[str, "Metric"]:
    """Return the columns of an evaluation, by their titles.

    If a text leaves a metric's patch size open, its title shows the one that these images get.
    """
    from torchmetrics import Metric

    from lightning_xai.metrics.patches import PatchMetric

    columns = []
    for entry in read_entries(given):
        metric, text = entry.instance, _without_modules(entry.text)
        if metric is None:
            name, *options = split_options(entry.text)
            cls = _metric_class(name) or import_subclass(name, Metric)
            metric = cls(**typed_options(cls, entry.init_args or options, {"seed": seed}))
        if not isinstance(metric, Metric):
            raise InputError(
                f"{type(metric).__name__} is not a metric. Give a name such as deletion, or an "
                "object of a subclass of ImageMetric."
            )
        if entry.instance is None and isinstance(metric, PatchMetric):
            metric = metric.for_images(image_size)
            # Pooled maps are also rescaled, so these are not the scores that fit reports.
            if "patch_size" not in str(entry):
                text += f",patch_size={metric.patch_size}"
        columns.append((entry.title(text), metric))
    return by_title("metrics", columns)


def parse_method(
    text: str, seed: int | None = None, init_args: dict[str, Any] | None = None
) -> NamedExplainer:
    """Return the explainer for ``NAME[,option=value...]``, ``var[,...]:NAME`` or a run's path.

    Whatever is not given keeps its class's default, as in Python.

    Args:
        text: What the user typed. A run's path may also have options.
        seed: For every explainer that takes one, and is not given its own.
        init_args: Options from a config, for a text that has none.
    """
    shared = {} if seed is None else {"seed": seed}

    def settings(cls: type[Explainer], options: list[str] | dict[str, Any]) -> dict[str, Any]:
        return typed_options(cls, options, shared, ["explainer"] if cls is explainers.VAR else [])

    if refined := re.fullmatch(r"(var(?:,[^:]*)?):(.+)", text, re.IGNORECASE):
        base = parse_method(refined[2], seed, init_args)
        var = explainers.VAR(
            base.explainer, **settings(explainers.VAR, split_options(refined[1])[1:])
        )
        return NamedExplainer(f"var:{base.name}", f"{refined[1]}:{base.title}", var)
    name, *options = split_options(text)
    cls = SPELLINGS.get(spelling(name))
    for source, *changes in ([text], re.split(r",(?=\w+=)", text)):
        if cls is None and os.path.exists(Path(source).expanduser()):  # noqa: PTH110 (long names)
            return learned_explainer(source, init_args or changes)._replace(title=text)
    if cls is None and CLASS_PATH.fullmatch(name):
        cls = import_subclass(name, Explainer)
        name = cls.__name__
    if cls is None or cls is explainers.VAR:
        hint = near_names(name, EXPLAINERS)
        if name.lower() == "var":
            hint = " VAR refines another method, as in var:gradcam."
        raise InputError(
            f"There is no method or run folder called {name!r}.{hint} The methods are: "
            f"{', '.join(EXPLAINERS)}."
        )
    return NamedExplainer(name.lower(), text, cls(**settings(cls, init_args or options)))


def learned_explainer(
    source: str, options: list[str] | dict[str, Any] | None = None
) -> NamedExplainer:
    """Return the maps of a trained run, named after its method, with these settings changed."""
    # These import Lightning, which only a trained method needs.
    from lightning_xai.methods import Learned, Method
    from lightning_xai.methods.checkpoints import HEADER, read_checkpoint
    from lightning_xai.methods.learned import adjustable_settings

    changes = {}
    if options:
        method = loaded_subclass(read_checkpoint(source)[HEADER]["method"], Method)
        fixed = constructor_arguments(method).keys() - adjustable_settings(method)
        changes = typed_options(method, options, {"classifier": None}, fixed)
    given = {
        name: value for name, value in changes.items() if (name, value) != ("classifier", None)
    }
    learned = Learned(source, settings=given)
    return NamedExplainer(type(learned.method).__name__.lower(), source, learned)


def fitting_names(model: Classifier) -> list[str]:
    """Return the name of every method that can explain this model."""
    return [name for name, cls in EXPLAINERS.items() if _refusal(cls(), model) is None]


def default_name(model: Classifier) -> str:
    """Return the first of the default methods that fits the model."""
    return next(name for name in _DEFAULTS if _refusal(EXPLAINERS[name](), model) is None)


def require_fit(method: NamedExplainer, model: Classifier) -> None:
    """Refuse a method that cannot be right for the model, naming those that can."""
    if (reason := _refusal(method.explainer, model)) is not None:
        raise UnsupportedModelError(
            f"{method.title} does not fit this model. {reason}\n"
            f"These do: {', '.join(fitting_names(model))}."
        )


def _refusal(explainer: Explainer, model: Classifier) -> str | None:
    try:
        with frozen_eval(model) as ready:
            explainer.require_fit(ready)
    except UnsupportedModelError as error:
        return str(error)
    return None


def as_learned(explainer: object) -> "Learned | None":
    """Return the explainer if it is a ``Learned``, without importing Lightning to find out."""
    cls: Any = loaded("lightning_xai.methods.learned.Learned")
    return explainer if cls is not None and isinstance(explainer, cls) else None


def _metric_class(name: str) -> type["Metric"] | None:
    """Return the metric of this name, or ``None`` if the name is a class path."""
    classes = metric_classes()
    for known, cls in classes.items():
        if spelling(known) == spelling(name):
            return cls
    if not CLASS_PATH.fullmatch(name):
        raise InputError(
            f"There is no metric called {name!r}.{near_names(name, classes)} The metrics are: "
            f"{', '.join(classes)}."
        )
    return None


def _instance_name(instance: object) -> str:
    """Return the command line's name for an object's class, or else the class's own name."""
    if type(instance) is explainers.VAR:
        return f"var:{_instance_name(instance.explainer)}"
    if learned := as_learned(instance):
        return type(learned.method).__name__.lower()
    known = EXPLAINERS if isinstance(instance, Explainer) else metric_classes()
    names = (name for name, cls in known.items() if type(instance) is cls)
    return next(names, type(instance).__name__)


def _without_modules(text: str) -> str:
    return re.sub(r"(^|:)(?:[A-Za-z_]\w*\.)+(?=[A-Z]\w*(,|$))", r"\1", text)


def by_title(key: str, named: list[tuple[str, T]]) -> dict[str, T]:
    """Return the titles and values as a dict, and refuse a title that is used twice."""
    table: dict[str, T] = {}
    for name, value in named:
        if table.setdefault(name, value) is not value:
            raise InputError(
                f"Two of the {key} are called {name!r}. Leave one out, or name it, as in "
                f"'- Another name: {name}'. In Python, a dict gives the names."
            )
    return table
