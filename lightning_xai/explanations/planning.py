"""From what the user asked for to a model, methods and targets that are known to fit together."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from lightning_xai import explainers
from lightning_xai.core import Classifier, Explainer, InputError
from lightning_xai.core.freezing import copied
from lightning_xai.evaluation.registry import (
    Entry,
    Given,
    NamedExplainer,
    as_learned,
    build_explainer,
    by_title,
    default_name,
    fitting_names,
    learned_explainer,
    read_entries,
    require_fit,
)
from lightning_xai.explainers.var import base_method
from lightning_xai.methods.loading import load_model

Target: TypeAlias = int | str
GivenTargets: TypeAlias = (
    Target | Sequence[Target] | Sequence[Sequence[Target]] | np.ndarray | Tensor
)

# The methods that pass each image through the network once, or not at all.
_ONE_PASS = (
    explainers.GradCAM,
    explainers.Saliency,
    explainers.InputXGradient,
    explainers.GuidedBackprop,
    explainers.GuidedGradCAM,
    explainers.Random,
    explainers.Centre,
    explainers.Edges,
)
# Fusing and its trial take as long as about ten passes, and then save a third of each.
_FEW_PASSES = 16


def model_and_methods(
    source: str | Path | nn.Module | None,
    given: Given[Explainer] | None,
    options: Mapping[str, Any],
    device: str | torch.device | None,
) -> tuple[Classifier, list[NamedExplainer], str]:
    """Return a classifier whose settings may be changed, methods that fit it, and its name.

    A method's name is checked before the model is loaded, which may take a download.

    Args:
        source: The model. By default, the run that is given as a method.
        given: The methods. By default a run's own maps, or else a good method for the model.
        options: For ``load_classifier``.
        device: By default a module stays where it is, and another model goes to the best device.
    """
    entries = _without_repeats(read_entries(given))
    methods = [build_explainer(entry) for entry in entries if entry.text != "all"]
    if device is not None or not isinstance(source, nn.Module):
        device = _device("auto" if device is None else device)
    source = _learned_source(methods) if source is None else source
    options = {**options, "image_size": options.get("image_size") or _learned_size(methods)}
    model, run = load_model(_loaded_run(source, methods) or source, **options)
    if device is not None and model.device != device:
        model = (copied(model) if isinstance(source, nn.Module) else model).to(device)
    if any(entry.text == "all" for entry in entries):
        names = {method.name for method in methods}
        methods += [build_explainer(Entry(n)) for n in fitting_names(model) if n not in names]
    if not methods and hasattr(run, "attribute") and not isinstance(source, nn.Module):
        methods = [learned_explainer(str(source))]
    methods = methods or [build_explainer(Entry(default_name(model)))]
    by_title("methods", [(method.title, method) for method in methods])
    for method in methods:
        require_fit(method, model)
    name = type(model.network).__name__ if isinstance(source, nn.Module) else str(source)
    return copy.copy(model), methods, name


def _without_repeats(entries: list[Entry]) -> list[Entry]:
    return list({(e.title(e.text), e.text, id(e.instance)): e for e in entries}.values())


def _learned_source(methods: list[NamedExplainer]) -> str:
    for method in methods:
        if learned := as_learned(method.explainer):
            return str(learned.source)
    raise InputError(
        "Name the model with --model (in Python, model): resnet50.a1_in1k, say, or a run folder."
    )


def _loaded_run(source: object, methods: list[NamedExplainer]) -> nn.Module | None:
    """Return this run's module, if a method holds it with its settings as they were trained."""
    name = None if isinstance(source, nn.Module) else str(source)
    for method in methods:
        learned = as_learned(base_method(method.explainer))
        if learned and str(learned.source) == name and not learned.settings:
            return learned.method
    return None


def _learned_size(methods: list[NamedExplainer]) -> tuple[int, int] | None:
    """Return the size at which DiffMask or AHA knows the model, so that both see one image."""
    for method in methods:
        learned = as_learned(base_method(method.explainer))
        if learned and not learned.own_network:
            return learned.method.model.image_size
    return None


def skip_needless_fusing(model: Classifier, methods: list[NamedExplainer], images: int) -> None:
    """Run the network as it is if the job has too few passes to pay for fusing its layers."""
    single = all(isinstance(base_method(method.explainer), _ONE_PASS) for method in methods)
    if single and images * len(methods) <= _FEW_PASSES:
        model.speed = "plain"


def select_targets(
    given: GivenTargets | None, model: Classifier, methods: list[NamedExplainer], images: int
) -> list[list[int]] | None:
    """Return the classes to explain in each image, or ``None`` for each image's top class."""
    rows = _target_rows(given, images)
    table = [list(dict.fromkeys(_class_index(target, model) for target in row)) for row in rows]
    if len({len(row) for row in table}) > 1:
        raise InputError("Give the same number of different targets for each image.")
    for method in methods:
        if getattr(method.explainer, "classes", None) == "given" and len(table[0]) < 2:
            raise InputError(f"{method.title} contrasts the targets. Give two or more targets.")
    if not table[0]:
        return None
    if not any(method.explainer.class_specific for method in methods):
        raise InputError(
            f"Targets would do nothing: {', '.join(method.title for method in methods)} gives one "
            "map for every class. Leave them out, or add a method such as gradcam."
        )
    return table if len(table) == images else table * images


def _target_rows(given: Any, images: int) -> list[list[Any]]:
    """Return one row of targets for all images, or a row for each."""
    if isinstance(given, np.ndarray | Tensor):
        if given.ndim == 1 and len(given) > 1 and images > 1:
            raise InputError(
                f"Targets of shape ({len(given)},) can be read in two ways. For one class in each "
                "image, give targets[:, None]. For all of them in every image, give "
                "targets.tolist()."
            )
        given = given.tolist()
    if given is None:
        return [[]]
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not (items and all(isinstance(item, list | tuple) for item in items)):
        return [items]
    if len(items) != images:
        raise InputError(
            f"Got {len(items)} lists of targets for {images} images. Give a list for each image, "
            "or one flat list for all."
        )
    return [list(row) for row in items]


def _class_index(target: Any, model: Classifier) -> int:
    """Read an index or a name. In a text, ``index:`` or ``name:`` before it says which."""
    if isinstance(target, np.generic | Tensor):
        target = target.tolist()
    if type(target) not in (int, str):
        raise InputError(f"Got {target!r} as a target. Give a class's index or its name.")
    text = target if isinstance(target, str) else f"index:{target}"
    if text.startswith("name:"):
        return model.class_index(text.removeprefix("name:"))
    if not re.fullmatch(r"(index:)?-?\d+", text):
        return model.class_index(text)
    index, names = int(text.removeprefix("index:")), model.class_names
    if names is None:
        return index
    named = names.index(text) if text in names else None
    if not 0 <= index < len(names):
        if named is not None:
            return named
        raise InputError(f"Target {index} is out of range. Give 0 to {len(names) - 1}, or a name.")
    if named not in (None, index):
        raise InputError(
            f"{text} is both the name of class {named} and the index of class {names[index]!r}. "
            f"Give name:{text} or index:{text}."
        )
    return index


def _device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:200]
        raise InputError(f"The device {name!r} cannot be used: {reason}\nTry cpu.") from None


def device_name(device: torch.device, chosen: bool) -> str:
    """Describe a device, and say why it is a CPU unless the user has ``chosen`` that."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    if device.type == "cpu" and not chosen:
        return f"cpu, because torch {torch.__version__} finds no GPU that it can use"
    return str(device)
