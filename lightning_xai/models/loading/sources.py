"""Turning whatever the user has into a Classifier, and saying what had to be assumed."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn
from torch.export import ExportedProgram

from lightning_xai.core import Classifier, InputError, Task
from lightning_xai.core.checks import exported
from lightning_xai.core.hardware import Speed
from lightning_xai.models.loading.building import (
    LoadedNetwork,
    as_size,
)
from lightning_xai.models.loading.class_names import (
    ClassNames,
    published_class_names,
    read_class_names,
)
from lightning_xai.models.loading.pretrained import (
    class_count,
    load_pretrained,
    timm_module,
    transformers_module,
)
from lightning_xai.models.loading.weights import load_weights_file

_FILE_SUFFIXES = (".bin", ".ckpt", ".pkl", ".pt", ".pth", ".safetensors", ".tar")
_UNSTATED = "since a module does not state it"
# An assumption is known by its subject.
_SUBJECTS = {
    "mean": "The mean",
    "std": "The std",
    "image_size": "The image size",
    "crop": "The crop",
    "class_names": "The class names",
}
_CROPS = {
    "center": "the largest centre crop",
    "squash": "the whole image, squashed",
    "border": "the whole image, padded",
}
_UNNORMALISED = (
    "The network is assumed to take pixels in [0, 1]. If it was trained on normalised images, and "
    "does not normalise them itself, give mean and std."
)


def load_network(
    source: str | Path | nn.Module,
    *,
    architecture: str | None = None,
    class_names: ClassNames | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    image_size: int | tuple[int, int] | None = None,
    speed: Speed | None = None,
    use_ema: bool | None = None,
    task: Task | None = None,
    prompt: str | None = None,
) -> Classifier:
    """Return a classifier from any source but our own runs, as ``load_classifier`` describes.

    Example:
        >>> model = load_network(timm.create_model("resnet10t"))
        >>> model.image_size, model.class_name(1)
        ((176, 176), 'goldfish, Carassius auratus')
    """
    size = None if image_size is None else as_size(image_size)
    names = None if class_names is None else read_class_names(class_names)
    given: dict[str, Any] = {
        "mean": _per_channel("mean", mean),
        "std": _per_channel("std", std),
        "image_size": size,
        "class_names": names,
        "speed": speed,
        "task": task,
    }
    given = {name: value for name, value in given.items() if value is not None}
    if isinstance(source, ExportedProgram):
        raise exported()
    if not isinstance(source, str | Path | nn.Module):
        raise InputError(
            f"Got a {type(source).__name__} as the model. Give a name, a path or an nn.Module; "
            "load a state dict into its network first."
        )
    is_file = not isinstance(source, nn.Module) and _is_file(source, architecture)
    for name, value in {"architecture": architecture, "use_ema": use_ema}.items():
        if value is not None and not is_file:
            raise InputError(f"{name} is only for a file of weights. Leave it out here.")
    if not isinstance(use_ema, bool | None):
        raise InputError(f"use_ema is {use_ema!r}. Give true or false.")
    if isinstance(source, nn.Module):
        source = _unwrapped(source)
        if isinstance(source, Classifier) and not given:
            return source
        found = _from_module(source, given)
    elif is_file:
        found = load_weights_file(source, architecture, size, use_ema)
    else:
        found = load_pretrained(source, size, names, prompt)
    count = class_count(found.network)
    if count and (published := published_class_names(found.config, count)):
        found.settings["class_names"] = published
        if not found.config.get("label_names"):
            found.assumed["class_names"] = f"ImageNet's, since the head has {count:,} outputs"
    binary = count == 1 and (found.settings | given).get("task") in (None, "multiclass")
    if names is not None and count and len(names) != (2 if binary else count):
        outputs = "one logit, for two classes, negative first" if binary else f"{count} classes"
        raise InputError(
            f"The network has {outputs}, but {len(names)} class names were given. Give one name "
            "for each class, in the order of the outputs."
        )
    model = Classifier(found.network, **found.settings | given)
    model.assumptions = found.notes
    if isinstance(source, Classifier):
        model.announced, model.trained_here = source.announced, source.trained_here
        model.history = source.history
    drop_assumptions(model, given)
    _assume(model, {name: why for name, why in found.assumed.items() if name not in given})
    return model


def _from_module(module: nn.Module, given: Collection[str]) -> LoadedNetwork:
    """Return a module with its library's preprocessing, which its training may not have followed.

    One with a ``forward`` of the user's own may normalise by itself, so nothing is assumed of it.
    """
    if isinstance(module, Classifier):
        kept = ("image_size", "class_names", "crop_fraction", "interpolation", "crop_mode", "speed")
        settings = {name: getattr(module, name) for name in kept}
        settings |= {name: getattr(module, name).flatten().tolist() for name in ("mean", "std")}
        settings["task"] = module.stated_task
        return LoadedNetwork(module.network, settings, notes=module.assumptions)
    if isinstance(config := getattr(module, "pretrained_cfg", None), dict):
        return timm_module(module, config)
    origin = str(getattr(module.forward, "__module__", ""))
    if origin.startswith("transformers.") and hasattr(module, "config"):
        return transformers_module(module, normalised="mean" in given and "std" in given)
    if origin.startswith("torchvision.models."):
        settings = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
        if isinstance(side := getattr(module, "image_size", None), int):
            settings["image_size"] = (side, side)
        assumed = dict.fromkeys(("mean", "std"), "as for torchvision's weights")
        return LoadedNetwork(module, settings, assumed | {"crop": _UNSTATED})
    if ("mean" in given) != ("std" in given):
        raise InputError("The module's preprocessing is unknown. Give both mean and std.")
    return LoadedNetwork(module, {}, dict.fromkeys(("mean", "std", "crop"), _UNSTATED))


def _unwrapped(module: nn.Module) -> nn.Module:
    """Return the network inside any ``DataParallel`` and ``torch.compile``."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else _unwrapped(compiled)


def _is_file(source: str | Path, architecture: str | None) -> bool:
    """Return whether this is meant as a file of weights, which may yet be missing."""
    # Unlike pathlib, os.path does not raise on a name that is too long.
    path = os.path.expanduser(source)  # noqa: PTH111
    named = path.lower().endswith(_FILE_SUFFIXES) and not os.path.isdir(path)  # noqa: PTH112
    described = architecture is not None and not timm.is_model(path)
    return named or described or os.path.isfile(path)  # noqa: PTH113


def _per_channel(name: str, values: Any) -> list[float] | None:
    if values is None:
        return None
    try:
        numbers = [float(value) for value in values]
    except (TypeError, ValueError):
        numbers = []
    if not numbers or not all(abs(number) <= 1 for number in numbers):
        raise InputError(
            f"{name} is {values!r}. Give one number for each channel, for pixels in [0, 1]: "
            "divide values for pixels in [0, 255] by 255."
        )
    return numbers


def _assume(model: Classifier, reasons: Mapping[str, str]) -> None:
    """Add a sentence for each of these settings, with its value and the reason for it."""
    crop = f"{_CROPS[model.crop_mode]}, with a {model.interpolation} filter"
    if model.crop_fraction < 1:
        crop = f"the central {100 * model.crop_fraction:.3g}% of {crop}"
    values = {"image_size": "×".join(map(str, model.image_size or ()))}
    for name, numbers in (("mean", model.mean), ("std", model.std)):
        values[name] = f"({', '.join(f'{number:.4g}' for number in numbers.flatten())})"
    sentences = []
    for name, subject in _SUBJECTS.items():
        if (reason := reasons.get(name)) is None:
            continue
        if name == "crop":
            sentences.append(f"{subject} is assumed to be {crop}, {reason}.")
        elif name == "class_names":
            sentences.append(f"{subject} are assumed to be {reason}. If they are not, give {name}.")
        else:
            remedy = f"If it is not, give {name}."
            sentences.append(f"{subject} is assumed to be {values[name]}, {reason}. {remedy}")
    if {"mean", "std"} <= reasons.keys() and not model.mean.any() and (model.std == 1).all():
        sentences[:2] = [_UNNORMALISED]
    model.assumptions = tuple(dict.fromkeys([*sentences, *model.assumptions]))


def drop_assumptions(model: Classifier, settings: Collection[str]) -> None:
    """Drop what was assumed about settings that the user has given."""
    starts = [f"{subject} " for name, subject in _SUBJECTS.items() if name in settings]
    if "mean" in settings or "std" in settings:
        starts.append(_UNNORMALISED)
    model.assumptions = tuple(s for s in model.assumptions if not s.startswith(tuple(starts)))
