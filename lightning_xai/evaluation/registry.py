"""The one parser of explainers' and metrics' names, and the choice of methods that fit a model."""

import copy
import os
import re
from collections.abc import Sequence
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torch import nn

from lightning_xai.core import Classifier, Explainer, InputError, UnsupportedModelError, near_names
from lightning_xai.core.configs import WRAPPER
from lightning_xai.core.explainer import base_method
from lightning_xai.core.runner import frozen_eval
from lightning_xai.evaluation.entries import Entry, Given, read_entries
from lightning_xai.evaluation.names import (
    EXPLAINERS,
    LIBRARIES,
    SPELLINGS,
    WRAPPERS,
    as_learned,
    instance_name,
    metric_classes,
)
from lightning_xai.evaluation.options import (
    CLASS_PATH,
    plain_options,
    spelling,
    split_options,
    typed_options,
)
from lightning_xai.evaluation.saved import Saved
from lightning_xai.explainers.adapters import Function
from lightning_xai.explainers.adapters.library import arguments_of
from lightning_xai.explainers.wrapper import Wrapper
from lightning_xai.methods.class_paths import (
    constructor_arguments,
    import_function,
    import_subclass,
    loaded_subclass,
)
from lightning_xai.models.loading.hub import hub_id
from lightning_xai.models.loading.zero_shot import ZeroShot

if TYPE_CHECKING:
    from torchmetrics import Metric

T = TypeVar("T")

# The last two need no gradient, and RISE fits images that are smaller than a window.
_DEFAULTS = ("fusedlibra", "libra", "inflow", "fusedcam", "gradcam", "ig", "occlusion", "rise")
_FUNCTION_PATH = re.compile(r"[A-Za-z_]\w*(\.\w+)*:[A-Za-z_]\w*(\.\w+)*")


class NamedExplainer(NamedTuple):
    """An explainer, with its name in file names and its title on the page."""

    name: str
    title: str
    explainer: Explainer


def build_explainer(entry: Entry, seed: int | None = None) -> NamedExplainer:
    """Return an entry's explainer. An object is used as it is, with its own seed."""
    if entry.instance is None:
        method = parse_method(entry.text, seed=seed, init_args=entry.init_args)
        return method._replace(title=entry.title(method.title))
    if isinstance(entry.instance, nn.Module) and not isinstance(entry.instance, Explainer):
        raise InputError(
            f"{type(entry.instance).__name__} is not an Explainer. Give a name such as gradcam, a "
            "run folder, a function, or an object of a subclass of Explainer."
        )
    explainer = entry.instance
    if not isinstance(explainer, Explainer):
        explainer = Function(explainer, seed=seed or 0)
    name = re.sub(r"(?s)\bsaved:.*", "saved", entry.text.lower())
    return NamedExplainer(name, entry.title(entry.text), explainer)


def build_explainers(given: Given[Explainer], seed: int) -> dict[str, Explainer]:
    """Return the rows of an evaluation, by their titles."""
    rows = []
    for entry in read_entries(given):
        explainer, text = build_explainer(entry, seed).explainer, entry.text
        if entry.instance is None and (learned := as_learned(base_method(explainer))):
            text = text.replace(str(learned.source), instance_name(learned), 1)
        rows.append((entry.title(_without_modules(text)), explainer))
    return by_title("explainers", rows)


def build_metrics(given: "Given[Metric]", seed: int, image_size: int) -> dict[str, "Metric"]:
    """Return the columns of an evaluation, by their titles.

    If a text leaves a metric's patch size open, its title shows the one that these images get.
    """
    from torchmetrics import Metric

    from lightning_xai.evaluation.scoring import for_side
    from lightning_xai.metrics import Swapped
    from lightning_xai.metrics.patches import PatchMetric

    columns = []
    for entry in read_entries(given):
        metric, text = entry.instance, _without_modules(entry.text)
        if metric is None:
            metric = _parse_metric(entry.text, seed, entry.init_args)
        if callable(metric) and not isinstance(metric, Explainer | nn.Module):
            raise InputError(
                f"{entry.text} is a function. Give a name as a text, such as 'deletion', or an "
                "object of a metric's class."
            )
        if not isinstance(metric, Metric):
            raise InputError(
                f"{type(metric).__name__} is not a metric. Give a name such as deletion, or an "
                "object of a subclass of ImageMetric."
            )
        if entry.instance is None:
            metric = for_side(metric, image_size)
            inner = metric.metric if isinstance(metric, Swapped) else metric
            # Pooled maps are also rescaled, so these are not the scores that fit reports.
            if isinstance(inner, PatchMetric) and "patch_size" not in str(entry):
                text += f",patch_size={inner.patch_size}"
        columns.append((entry.title(text), metric))
    return by_title("metrics", columns)


def parse_method(
    text: str, seed: int | None = None, init_args: dict[str, Any] | None = None
) -> NamedExplainer:
    """Return the explainer for ``NAME[,option=value...]``, ``var[,...]:NAME`` or a run's path.

    The other wrappers are written as ``var`` is. A name may also be ``captum:NAME``,
    ``pytorch_grad_cam:NAME``, ``module:function`` or ``saved:FOLDER``. Whatever is not given keeps
    its class's default, as in Python.

    Args:
        text: What the user typed. A run's path may also have options.
        seed: For every explainer that takes one, and is not given its own.
        init_args: Options from a config, for a text that has none.
    """
    shared: dict[str, Any] = {} if seed is None else {"seed": seed}

    def settings(cls: type[Explainer], options: list[str] | dict[str, Any]) -> dict[str, Any]:
        return typed_options(
            cls, options, shared, ["explainer"] if issubclass(cls, Wrapper) else []
        )

    if wrapped := re.fullmatch(f"({WRAPPER}):(.+)", text, re.IGNORECASE):
        prefix, *options = split_options(wrapped[1])
        base, kind = parse_method(wrapped[2], seed, init_args), WRAPPERS[prefix.lower()]
        wrapper = kind(base.explainer, **settings(kind, options))
        return NamedExplainer(f"{kind.prefix}:{base.name}", f"{wrapped[1]}:{base.title}", wrapper)
    name, *options = split_options(text)
    cls = SPELLINGS.get(spelling(name))
    for source, *changes in ([text], re.split(r",(?=\w+=)", text)):
        is_local = os.path.exists(Path(source).expanduser())  # noqa: PTH110 (long names)
        if cls is None and (is_local or hub_id(source)):
            return learned_explainer(source, init_args or changes)._replace(title=text)
    prefix, colon, rest = name.partition(":")
    if colon and prefix.lower() == "saved":
        return NamedExplainer("saved", text, _saved(text.partition(":")[2], init_args))
    if colon and (library := LIBRARIES.get(prefix.lower().replace("-", "_"))):
        method = library(rest.strip(), **shared | plain_options(init_args or options))
        return NamedExplainer(method.title.lower(), text, method)
    is_around_a_method = colon and spelling(rest.partition(":")[0]) in {*SPELLINGS, *WRAPPERS}
    if is_around_a_method and (meant := get_close_matches(prefix.lower(), WRAPPERS, 1, 0.75)):
        raise InputError(f"There is no method called {prefix!r}. Did you mean {meant[0]}:{rest}?")
    if _FUNCTION_PATH.fullmatch(name):
        function = _function(name, shared, plain_options(init_args or options))
        return NamedExplainer(function.title.lower(), text, function)
    if cls is None and CLASS_PATH.fullmatch(name):
        cls = import_subclass(name, Explainer)
        name = cls.__name__
    if cls is None or (cls in WRAPPERS.values() and cls not in EXPLAINERS.values()):
        theirs = [f"{p}:{n}" for p, one in LIBRARIES.items() for n in one.methods]
        exact = [one for one in theirs if spelling(one.partition(":")[2]) == spelling(name)]
        hint = near_names(name, exact or (theirs if colon else EXPLAINERS))
        for prefix, kind in WRAPPERS.items():
            if name.lower() in (prefix, kind.__name__.lower()):
                hint = f" {kind.__name__} refines another method, as in {prefix}:gradcam."
        raise InputError(
            f"There is no method or run folder called {name!r}.{hint} The methods are: "
            f"{', '.join(EXPLAINERS)}. Other people's are captum:NAME, pytorch_grad_cam:NAME, "
            "module:function and saved:FOLDER."
        )
    return NamedExplainer(name.lower(), text, cls(**settings(cls, init_args or options)))


def _saved(text: str, init_args: dict[str, Any] | None) -> Saved:
    """Read ``FOLDER[,option=value...]``, where a method's title may have options of its own."""
    known = "|".join(constructor_arguments(Saved))
    folder, *options = re.split(rf",(?=(?:{known})=)", text.strip())
    if not os.path.isdir(Path(folder).expanduser()):  # noqa: PTH112 (long names)
        folder, *unknown = re.split(r",(?=\w+=)", folder)
        options += unknown
    if not folder:
        raise InputError("saved: names no folder. Give saved:FOLDER, with no space.")
    return Saved(folder, **typed_options(Saved, init_args or options, {}, ["folder"]))


def _function(path: str, shared: dict[str, Any], options: dict[str, Any]) -> Function:
    """Import ``module:function``. Each option is the function's own, or else ``Function``'s."""
    prefix, _, name = path.partition(":")
    if any(name in one.methods and near_names(prefix, [p]) for p, one in LIBRARIES.items()):
        raise InputError(f"There is no library called {prefix!r}.{near_names(prefix, LIBRARIES)}")
    function = import_function(path)
    theirs, ours = list(arguments_of(function))[3:], constructor_arguments(Function).keys()
    for option in options.keys() - {*theirs, *ours - {"function"}}:
        known = [*theirs, *sorted(ours - {"function"})]
        raise InputError(
            f"{option!r} is not an option of {path}.{near_names(option, known)} Give "
            f"option=value, with one of: {', '.join(known)}."
        )
    given = {option: options.pop(option) for option in theirs if option in options}
    settings = typed_options(Function, options, shared, ["function"])
    return Function(partial(function, **given) if given else function, **settings)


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
    return [name for name, cls in EXPLAINERS.items() if fits(cls(), model)]


def fits(explainer: Explainer, model: Classifier) -> bool:
    """Return whether a method can be right for this model."""
    return _refusal(explainer, model) is None


def default_name(model: Classifier, size: Sequence[int] | None = None) -> str:
    """Return the first of the default methods that fits the model, on images of this (H, W)."""
    if size is not None:
        model = copy.copy(model)
        model.image_size = size[0], size[1]
    # What all texts have in common takes up much of a zero-shot map, and a contrast removes it.
    contrasts = isinstance(model.network, ZeroShot) and len(model.network.class_names) > 1
    for name in ("libracontrast", *_DEFAULTS) if contrasts else _DEFAULTS:
        if (reason := _refusal(parse_method(name).explainer, model)) is None:
            return name
    raise UnsupportedModelError(reason)


def for_model(entries: list[Entry], model: Classifier) -> list[Entry]:
    """Return the entries with ``all`` spelt out, or the default method if there are none."""
    named = [entry for entry in entries if entry.text != "all" or entry.instance is not None]
    if len(named) == len(entries):
        return entries or [Entry(default_name(model))]
    taken = {spelling(entry.title(entry.text)) for entry in named}
    return named + [Entry(name) for name in fitting_names(model) if name not in taken]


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


def _parse_metric(text: str, seed: int, init_args: dict[str, Any] | None) -> "Metric":
    """Return the metric for ``NAME[,option=value...]``, or ``swapped[,...]:`` before that."""
    from torchmetrics import Metric

    from lightning_xai.metrics import Swapped

    shared = {"seed": seed}
    if parts := re.fullmatch(r"(swapped(?:,[^:]*)?):(.+)", text, re.IGNORECASE):
        own = typed_options(Swapped, split_options(parts[1])[1:], shared, ["metric", "donors"])
        return Swapped(_parse_metric(parts[2].strip(), seed, init_args), **own)
    name, *options = split_options(text)
    cls = _metric_class(name) or import_subclass(name, Metric)
    if cls is Swapped:
        raise InputError("swapped goes before a metric, as in swapped:insertion_minus_deletion.")
    return cls(**typed_options(cls, init_args or options, shared))


def _metric_class(name: str) -> type["Metric"] | None:
    """Return the metric of this name, or ``None`` if the name is a class path."""
    classes = metric_classes()
    for known, cls in classes.items():
        if spelling(known) == spelling(name):
            return cls
    if not CLASS_PATH.fullmatch(name):
        choices = [f"swapped:{name.partition(':')[2]}"] if ":" in name else classes
        raise InputError(
            f"There is no metric called {name!r}.{near_names(name, choices)} The metrics are: "
            f"{', '.join(classes)}."
        )
    return None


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
