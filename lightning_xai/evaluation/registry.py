"""From the names on the command line to explainers that fit the model."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from lightning_xai import explainers
from lightning_xai.core import Classifier, Explainer, InputError, UnsupportedModelError, near_names
from lightning_xai.core.runner import frozen_eval
from lightning_xai.evaluation.options import CLASS_PATH, spelling, split_options, typed_options
from lightning_xai.methods import Learned, Method
from lightning_xai.methods.checkpoints import HEADER, read_checkpoint
from lightning_xai.methods.class_paths import (
    constructor_arguments,
    import_subclass,
    loaded_subclass,
)
from lightning_xai.methods.learned import adjustable_settings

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


class Choice(NamedTuple):
    """An explainer, with its name in file names and its title on the page."""

    name: str
    title: str
    explainer: Explainer


def parse_method(
    text: str,
    chunk_size: int | None = None,
    seed: int | None = None,
    init_args: dict[str, Any] | None = None,
) -> Choice:
    """Return the explainer for ``NAME[,option=value...]``, ``var[,...]:NAME`` or a run's path.

    Whatever is not given keeps its class's default, as in Python.

    Args:
        text: What the user typed. A run's path may also have options.
        chunk_size: For every explainer that is not given its own.
        seed: Likewise, for those that take one.
        init_args: Options from a config, for a text that has none.
    """
    shared = {k: v for k, v in (("chunk_size", chunk_size), ("seed", seed)) if v is not None}

    def settings(cls: type[Explainer], options: list[str] | dict[str, Any]) -> dict[str, Any]:
        return typed_options(cls, options, shared, ["explainer"] * (cls is explainers.VAR))

    if refined := re.fullmatch(r"(var(?:,[^:]*)?):(.+)", text, re.IGNORECASE):
        base = parse_method(refined[2], chunk_size, seed, init_args)
        var = explainers.VAR(
            base.explainer, **settings(explainers.VAR, split_options(refined[1])[1:])
        )
        return Choice(f"var:{base.name}", f"{refined[1]}:{base.title}", var)
    name, *options = split_options(text)
    cls = SPELLINGS.get(spelling(name))
    for source, *changes in ([text], re.split(r",(?=\w+=)", text)):
        if cls is None and os.path.exists(Path(source).expanduser()):  # noqa: PTH110 (long names)
            return learned_choice(source, chunk_size, init_args or changes)._replace(title=text)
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
    return Choice(name.lower(), text, cls(**settings(cls, init_args or options)))


def learned_choice(
    source: str, chunk_size: int | None, options: list[str] | dict[str, Any] | None = None
) -> Choice:
    """Return the maps of a trained run, named after its method, with these settings changed."""
    changes = {}
    if options:
        method = loaded_subclass(read_checkpoint(source)[HEADER]["method"], Method)
        fixed = constructor_arguments(method).keys() - adjustable_settings(method)
        changes = typed_options(method, options, {"classifier": None}, fixed)
    given = {
        name: value for name, value in changes.items() if (name, value) != ("classifier", None)
    }
    learned = Learned(source, settings=given, chunk_size=chunk_size or Learned.chunk_size)
    return Choice(type(learned.method).__name__.lower(), source, learned)


def fitting_names(model: Classifier) -> list[str]:
    """Return the name of every method that can explain this model."""
    return [name for name, cls in EXPLAINERS.items() if _refusal(cls(), model) is None]


def default_name(model: Classifier) -> str:
    """Return the first of the default methods that fits the model."""
    return next(name for name in _DEFAULTS if _refusal(EXPLAINERS[name](), model) is None)


def require_fit(choice: Choice, model: Classifier) -> None:
    """Refuse a method that cannot be right for the model, naming those that can."""
    if (reason := _refusal(choice.explainer, model)) is not None:
        raise UnsupportedModelError(
            f"{choice.title} does not fit this model. {reason}\n"
            f"These do: {', '.join(fitting_names(model))}."
        )


def _refusal(explainer: Explainer, model: Classifier) -> str | None:
    try:
        with frozen_eval(model) as ready:
            explainer.check(ready)
    except UnsupportedModelError as error:
        return str(error)
    return None
