"""From the names on the command line to explainers that fit the model."""

import inspect
import re
from pathlib import Path
from typing import Any, NamedTuple

from jsonargparse import ArgumentError, ArgumentParser

from lightning_xai import explainers
from lightning_xai.core import Classifier, Explainer, InputError, UnsupportedModelError, near_names
from lightning_xai.core.explainer import borrowed
from lightning_xai.methods import Learned
from lightning_xai.methods.class_paths import import_subclass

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
_SPELLINGS = EXPLAINERS | {cls.__name__.lower(): cls for cls in EXPLAINERS.values()}
_SPELLINGS |= {"gradcampp": explainers.GradCAMPlusPlus, "center": explainers.Centre}
# The page draws positive values as evidence for the class, whatever the sign of its logit.
_PAGE_SETTINGS: dict[type[Explainer], dict[str, Any]] = {explainers.LRP: {"oriented": True}}
_DEFAULTS = ("inflow", "libra", "gradcam", "ig")


class Choice(NamedTuple):
    """An explainer, with its name in file names and its title on the page."""

    name: str
    title: str
    explainer: Explainer


def parse_method(text: str, chunk_size: int) -> Choice:
    """Return the explainer for ``NAME[,option=value...]``, ``var[,...]:NAME`` or a run's path."""
    if refined := re.fullmatch(r"(var(?:,[^:]*)?):(.+)", text, re.IGNORECASE):
        base = parse_method(refined[2], chunk_size)
        settings = _settings(explainers.VAR, _split(refined[1])[1:], chunk_size)
        var = explainers.VAR(base.explainer, **settings)
        return Choice(f"var:{base.name}", f"{refined[1]}:{base.title}", var)
    name, *options = _split(text)
    cls = _SPELLINGS.get(re.sub(r"[-_]", "", name.lower()))
    if cls is None and Path(text).expanduser().exists():
        return learned_choice(text, chunk_size)
    if cls is None and re.fullmatch(r"\w+(\.\w+)*\.[A-Z]\w*", name):
        cls = import_subclass(name, Explainer)
        name = cls.__name__
    if cls is None:
        hint = near_names(name, EXPLAINERS)
        if name.lower() == "var":
            hint = " VAR refines another method, as in var:gradcam."
        raise InputError(
            f"There is no method or run folder called {name!r}.{hint} The methods are: "
            f"{', '.join(EXPLAINERS)}."
        )
    return Choice(name.lower(), text, cls(**_settings(cls, options, chunk_size)))


def learned_choice(source: str, chunk_size: int) -> Choice:
    """Return the maps of a trained run, named after its method."""
    learned = Learned(source, chunk_size=chunk_size)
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
        with borrowed(model) as ready:
            explainer.check(ready)
    except UnsupportedModelError as error:
        return str(error)
    return None


def _split(text: str) -> list[str]:
    """Split at the commas that are not inside a list."""
    return re.split(r",(?![^\[]*\])", text)


def _settings(cls: type[Explainer], options: list[str], chunk_size: int) -> dict[str, Any]:
    """Read ``option=value`` words by the types that the explainer declares."""
    known = inspect.signature(cls).parameters.keys() - {"explainer"}
    names = [option.partition("=")[0] for option in options]
    for name, option in zip(names, options, strict=True):
        if name not in known or "=" not in option:
            raise InputError(
                f"{option!r} is not an option of {cls.__name__}.{near_names(name, known - {name})} "
                f"Give option=value, with one of: {', '.join(sorted(known))}."
            )
    for name in known - set(names):
        parameter = inspect.signature(cls).parameters[name]
        if parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD:
            raise InputError(f"{cls.__name__} needs {name}. Add ,{name}=VALUE to the method.")
    settings = _PAGE_SETTINGS.get(cls, {}) | {"chunk_size": chunk_size}
    if options:
        parser = ArgumentParser(exit_on_error=False)
        skipped = set(inspect.signature(cls).parameters) - set(names)
        parser.add_class_arguments(cls, skip=skipped, fail_untyped=False)
        try:
            settings |= parser.parse_args([f"--{option}" for option in options]).as_dict()
        except ArgumentError as error:
            reason = " ".join(str(error).split())[:300]
            raise InputError(f"{cls.__name__} cannot take {','.join(options)}. {reason}") from None
    return {name: value for name, value in settings.items() if name in known}
