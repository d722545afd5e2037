"""Turning whatever the user has into a Classifier, and saying what had to be assumed."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.export import ExportedProgram

from lightning_xai.core import Classifier, InputError, Task
from lightning_xai.core.errors import counted
from lightning_xai.core.freezing import frozen
from lightning_xai.core.hardware import Speed
from lightning_xai.models.loading import torchvision_weights
from lightning_xai.models.loading.building import LoadedNetwork, as_size, for_channels
from lightning_xai.models.loading.class_names import (
    ClassNames,
    published_class_names,
    read_class_names,
)
from lightning_xai.models.loading.exported import with_exported_wrapped
from lightning_xai.models.loading.factories import refuse_script
from lightning_xai.models.loading.model_files import file_kind, read_network
from lightning_xai.models.loading.onnx_graph import OnnxNetwork
from lightning_xai.models.loading.pretrained import (
    check_zero_shot,
    class_count,
    load_pretrained,
    merge_adapters,
    nested_task,
    published_module,
)
from lightning_xai.models.loading.programs import Program
from lightning_xai.models.loading.scripted import ScriptedNetwork
from lightning_xai.models.loading.weights import load_weights_file

_FILE_SUFFIXES = (".bin", ".ckpt", ".pkl", ".pt", ".pt2", ".pth", ".safetensors", ".tar")
_UNSTATED = "since a module does not state it"
_USUAL_SIZE = (224, 224)
_FOR_WHOLE_IMAGES = " For whole images, set resize to squash. A dataset's option is --data.resize."
# An assumption is known by its subject.
_SUBJECTS = {
    "mean": "The mean",
    "std": "The std",
    "channels": "The number of channels",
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
    source: str | Path | nn.Module | ExportedProgram,
    *,
    architecture: str | None = None,
    class_names: ClassNames | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    image_size: int | tuple[int, int] | None = None,
    speed: Speed | None = None,
    use_ema: bool | None = None,
    task: Task | None = None,
    prompt: str | Sequence[str] | None = None,
    trust_code: bool = False,
) -> Classifier:
    """Return a classifier from any source but runs and factories, as ``load_classifier`` describes.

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
    if not isinstance(source, str | Path | nn.Module | ExportedProgram):
        how = "call it" if callable(source) else "load a state dict into its network first"
        raise InputError(
            f"Got a {type(source).__name__} as the model. Give a name, a path or an nn.Module; "
            f"{how}."
        )
    kind = file_kind(source) if architecture is None else None
    is_file = isinstance(source, str | Path) and not kind and _is_file(source, architecture)
    for name, value in {"architecture": architecture, "use_ema": use_ema}.items():
        if value is not None and not is_file:
            raise InputError(f"{name} is only for a file of weights. Leave it out here.")
    if not isinstance(use_ema, bool | None):
        raise InputError(f"use_ema is {use_ema!r}. Give true or false.")
    if isinstance(source, str | Path):
        refuse_script(source)
        source = read_network(source, kind, trust_code) if kind else source
    if isinstance(source, nn.Module | ExportedProgram):
        source = as_network(source)
        if isinstance(source, Classifier) and not given and prompt is None:
            return source
        found = _from_module(source, given, prompt)
    elif is_file:
        found = load_weights_file(source, architecture, size, use_ema)
    elif str(source).startswith(torchvision_weights.PREFIX):
        found = torchvision_weights.load_torchvision(str(source))
    else:
        found = load_pretrained(source, size, names, prompt)
    check_zero_shot(found.network, names, prompt)
    _require_channels(found, given)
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
    model.assumptions, model.floors_crop = found.notes, found.floors_crop
    model.stated_task = model.stated_task or nested_task(model)
    if isinstance(found.network, OnnxNetwork) and model.task != "regression":
        found.network.require_logits()
    if isinstance(source, Classifier):
        model.announced, model.trained_here = source.announced, source.trained_here
        model.history = source.history
    stated = _stated(given)
    drop_assumptions(model, stated)
    _assume(model, {name: why for name, why in found.assumed.items() if name not in stated})
    return model


def as_network(source: nn.Module | ExportedProgram) -> nn.Module:
    """Return a module that acts as any other: without its wrappers, or around a fixed graph."""
    if isinstance(source, nn.Module):
        source = merge_adapters(_unwrapped(source))
    if isinstance(source, torch.jit.ScriptModule):
        return ScriptedNetwork(source)
    return with_exported_wrapped(source)


def _from_module(
    module: nn.Module, given: Mapping[str, Any], prompt: str | Sequence[str] | None
) -> LoadedNetwork:
    """Return a module with its library's preprocessing, which its training may not have followed.

    One with a ``forward`` of the user's own may normalise by itself, so nothing is assumed of it.
    """
    if isinstance(module, Classifier):
        kept = ("image_size", "class_names", "crop_fraction", "interpolation", "crop_mode", "speed")
        settings = {name: getattr(module, name) for name in kept}
        settings |= {name: getattr(module, name).flatten().tolist() for name in ("mean", "std")}
        settings["task"] = module.stated_task
        notes, floors = module.assumptions, module.floors_crop
        return LoadedNetwork(module.network, settings, notes=notes, floors_crop=floors)
    if found := published_module(module, given, prompt):
        return found
    is_torchvision = str(getattr(module.forward, "__module__", "")).startswith(
        "torchvision.models."
    )
    if ("mean" in given) != ("std" in given) and not is_torchvision:
        raise InputError("The module's preprocessing is unknown. Give both mean and std.")
    found = LoadedNetwork(module, {}, dict.fromkeys(("mean", "std", "crop"), _UNSTATED))
    if isinstance(module, Program):
        _describe_program(found, module, given.get("image_size"))
    is_known = found.channels is not None or {"mean", "std"} <= given.keys()
    channels = found.channels or (3 if is_known else _first_channels(module, given))
    if channels != 3 and not is_known:
        found.assumed["channels"] = "as the network's first convolution takes"
    found.settings |= {"mean": [0.0] * channels, "std": [1.0] * channels}
    if is_torchvision:
        found.settings["mean"] = for_channels(IMAGENET_DEFAULT_MEAN, channels)
        found.settings["std"] = for_channels(IMAGENET_DEFAULT_STD, channels)
        found.assumed |= dict.fromkeys(("mean", "std"), "as for torchvision's weights")
        if isinstance(side := getattr(module, "image_size", None), int):
            found.settings["image_size"] = (side, side)
    return found


def _describe_program(found: LoadedNetwork, program: Program, size: tuple[int, int] | None) -> None:
    """Add the channels and the size that a program's input states."""
    shape = program.input_shape
    found.channels = shape.channels
    if size is not None:
        shape.require_size(*size)
    elif program.example_size is not None:
        found.settings["image_size"] = program.example_size
        if shape.size is None:
            found.assumed["image_size"] = "as in the example that it was exported with"
    elif isinstance(program, OnnxNetwork):
        # Without a size there is no trial, which alone finds out that no gradient comes back.
        side = shape.height or shape.width
        found.settings["image_size"] = (side, side) if side else _USUAL_SIZE
        found.assumed["image_size"] = "since the file does not fix it"


class _Reached(BaseException):
    """Ends a pass at its first convolution. A network's own handlers do not catch it."""


def _first_channels(network: nn.Module, given: Mapping[str, Any]) -> int:
    """Return the channels that a network's first convolution needs its images to have.

    Unless that is 3, RGB images are tried: a step before it may turn them grey, or fold them.
    """
    weights: Iterator[Tensor] = (
        one for name, one in network.named_parameters() if name.endswith("weight")
    )
    if isinstance(network, ScriptedNetwork):
        weights = network.weights()
    kernel = next((w for w in weights if not nn.parameter.is_lazy(w) and w.ndim == 4), None)
    if kernel is None or kernel.shape[1] == 3:
        return 3
    channels = kernel.shape[1]

    def reach(layer: nn.Conv2d, inputs: tuple[Tensor, ...]) -> None:
        nonlocal channels
        channels = max(3 * layer.in_channels // inputs[0].shape[-3], 1)
        raise _Reached

    with ExitStack() as stack, frozen(network), torch.no_grad(), suppress(Exception, _Reached):
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):
                stack.enter_context(layer.register_forward_pre_hook(reach))
        network(kernel.new_zeros(2, 3, *given.get("image_size", (64, 64))))
        return 3
    return channels


def _require_channels(found: LoadedNetwork, given: Mapping[str, Any]) -> None:
    for name in ("mean", "std"):
        if name in given and found.channels not in (None, len(given[name])):
            raise InputError(
                f"{name} has {counted(len(given[name]), 'number')}, and the network takes "
                f"{counted(found.channels or 0, 'channel')}. Give one number for each channel."
            )


def _stated(given: Collection[str]) -> set[str]:
    """Name what these settings state. A mean also tells the number of channels."""
    return {*given, "channels"} if "mean" in given else set(given)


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
        is_number = isinstance(values, int | float)
        numbers = [float(value) for value in ([values] if is_number else values)]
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
    size = "×".join(map(str, model.image_size or ()))
    values = {"image_size": size, "channels": str(model.channels)}
    for name, numbers in (("mean", model.mean), ("std", model.std)):
        values[name] = f"({', '.join(f'{number:.4g}' for number in numbers.flatten())})"
    sentences = []
    for name, subject in _SUBJECTS.items():
        if (reason := reasons.get(name)) is None:
            continue
        if name == "crop":
            remedy = _FOR_WHOLE_IMAGES if model.crop_mode == "center" else ""
            sentences.append(f"{subject} is assumed to be {crop}, {reason}.{remedy}")
        elif name == "class_names":
            sentences.append(f"{subject} are assumed to be {reason}. If they are not, give {name}.")
        else:
            remedy = f"If it is not, give {'mean and std' if name == 'channels' else name}."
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
