"""Turning whatever the user has into a Classifier, and saying what had to be assumed."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import timm
from torch import nn
from torch.export import ExportedProgram

from lightning_xai.core.checks import check_task, exported
from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError
from lightning_xai.core.hardware import Speed
from lightning_xai.models.loading.building import (
    LoadedNetwork,
    as_size,
    preprocessing,
    registered_config,
)
from lightning_xai.models.loading.class_names import ClassNames, read_class_names
from lightning_xai.models.loading.hub import find_published
from lightning_xai.models.loading.modules import (
    class_count,
    describe_module,
    name_classes,
    unwrapped,
)
from lightning_xai.models.loading.state_dicts import load_weights_file
from lightning_xai.models.loading.weights import read_tensor_file

_FILE_SUFFIXES = (".bin", ".ckpt", ".pkl", ".pt", ".pth", ".safetensors", ".tar")
# An assumption is known by its subject.
_SUBJECTS = {
    "mean": "The mean",
    "std": "The std",
    "image_size": "The image size",
    "crop": "The crop",
    "class_names": "The class names",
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
    }
    given = {name: value for name, value in given.items() if value is not None}
    if isinstance(source, ExportedProgram):
        raise exported()
    if not isinstance(source, str | Path | nn.Module):
        raise InputError(
            f"Got a {type(source).__name__} as the model. Give a name, a path or an nn.Module; "
            "load a state dict into its network first."
        )
    is_file = not isinstance(source, nn.Module) and (architecture is not None or _is_file(source))
    for name, value in {"architecture": architecture, "use_ema": use_ema}.items():
        if value is not None and not is_file:
            raise InputError(f"{name} is only for a file of weights. Leave it out here.")
    if isinstance(source, nn.Module):
        source = unwrapped(source)
        if isinstance(source, Classifier) and not given:
            return source
        found = _from_module(source, given)
    elif is_file:
        found = _from_file(source, architecture, size, use_ema)
    else:
        found = _from_name(source, size)
    count = class_count(found.network)
    if names is not None and count and len(names) != max(count, 2):
        outputs = f"{count} classes" if count > 1 else "one logit, for two classes, negative first"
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


def _from_name(source: str | Path, size: tuple[int, int] | None) -> LoadedNetwork:
    published = find_published(source)
    settings = preprocessing(published.config)
    network = published.build(published.options, None, size or settings["image_size"]).eval()
    check_task(published.saved, published.name, class_count(network) or 2)
    found = LoadedNetwork(network, settings, dict(published.assumed))
    name_classes(found, published.config)
    if published.repository is None:  # timm's registry knows what its own weights were trained on.
        found.assumed.clear()
    return found


def _from_file(
    path: str | Path, architecture: str | None, size: tuple[int, int] | None, use_ema: bool | None
) -> LoadedNetwork:
    if architecture is None:
        read_tensor_file(path)  # A file that cannot be read is the first thing to mend.
        folder = Path(path).expanduser().parent
        other = f", or give its folder, {folder}" if (folder / "config.json").is_file() else ""
        raise InputError(
            f"{path} holds weights but not the network that they belong to. Give its timm name "
            f"as the architecture, such as 'resnet50'{other}."
        )
    if isinstance(path, str) and timm.is_model(path) and not _is_file(path):
        raise InputError(f"architecture is only for a file of weights. Leave it out for {path}.")
    if not isinstance(use_ema, bool | None):
        raise InputError(f"use_ema is {use_ema!r}. Give true or false.")
    found = load_weights_file(path, architecture, size, use_ema)
    name_classes(found, registered_config(architecture))
    return found


def _from_module(module: nn.Module, given: dict[str, Any]) -> LoadedNetwork:
    if isinstance(module, Classifier):
        kept = ("image_size", "class_names", "crop_fraction", "interpolation", "crop_mode", "speed")
        settings = {name: getattr(module, name) for name in kept}
        settings |= {name: getattr(module, name).flatten().tolist() for name in ("mean", "std")}
        return LoadedNetwork(module.network, settings, notes=module.assumptions)
    found = describe_module(module, normalised={"mean", "std"} <= given.keys())
    if "mean" not in found.settings and ("mean" in given) != ("std" in given):
        raise InputError("The module's preprocessing is unknown. Give both mean and std.")
    return found


def _is_file(source: str | Path) -> bool:
    path = os.path.expanduser(source)  # noqa: PTH111
    return os.path.isfile(path) or (  # noqa: PTH113 (pathlib raises on a name that is too long)
        path.lower().endswith(_FILE_SUFFIXES) and not os.path.isdir(path)  # noqa: PTH112
    )


def _per_channel(name: str, values: Any) -> list[float] | None:
    if values is None:
        return None
    try:
        numbers = [float(value) for value in values]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != 3 or not all(abs(number) <= 1 for number in numbers):
        raise InputError(
            f"{name} is {values!r}. Give three numbers, for pixels in [0, 1]: divide values for "
            "pixels in [0, 255] by 255."
        )
    return numbers


def _assume(model: Classifier, reasons: Mapping[str, str]) -> None:
    """Add a sentence for each of these settings, with its value and the reason for it."""
    sentences = {
        name: _sentence(model, name, reasons[name]) for name in _SUBJECTS if name in reasons
    }
    if {"mean", "std"} <= reasons.keys() and not model.mean.any() and (model.std == 1).all():
        sentences |= {"mean": _UNNORMALISED, "std": _UNNORMALISED}
    model.assumptions = tuple(dict.fromkeys([*sentences.values(), *model.assumptions]))


def drop_assumptions(model: Classifier, settings: Collection[str]) -> None:
    """Drop what was assumed about settings that the user has given."""
    starts = [f"{subject} " for name, subject in _SUBJECTS.items() if name in settings]
    if "mean" in settings or "std" in settings:
        starts.append(_UNNORMALISED)
    model.assumptions = tuple(s for s in model.assumptions if not s.startswith(tuple(starts)))


def _sentence(model: Classifier, name: str, reason: str) -> str:
    subject = _SUBJECTS[name]
    if name == "crop":
        return f"{subject} is assumed to be {_crop(model)}, {reason}."
    if name == "class_names":
        return f"{subject} are assumed to be {reason}. If they are not, give class_names."
    if name == "image_size":
        value = "×".join(map(str, model.image_size or ()))
    else:
        value = _numbers(getattr(model, name).flatten().tolist())
    return f"{subject} is assumed to be {value}, {reason}. If it is not, give {name}."


def _crop(model: Classifier) -> str:
    shape = {
        "center": "the largest centre crop",
        "squash": "the whole image, squashed",
        "border": "the whole image, padded",
    }[model.crop_mode]
    share = f"the central {100 * model.crop_fraction:.3g}% of " if model.crop_fraction < 1 else ""
    return f"{share}{shape}, with a {model.interpolation} filter"


def _numbers(values: Iterable[float]) -> str:
    return f"({', '.join(f'{value:.4g}' for value in values)})"
