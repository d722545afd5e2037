"""Turning whatever the user has into a Classifier."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
from torch import nn

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError, UnsupportedModelError
from lightning_xai.core.speed import Speed
from lightning_xai.models.building import as_size, preprocessing, registered_config
from lightning_xai.models.class_names import ClassNames, published_class_names, read_class_names
from lightning_xai.models.published import find_published
from lightning_xai.models.state_dicts import load_weights_file
from lightning_xai.models.weights import read_tensor_file

_FILE_SUFFIXES = (".bin", ".ckpt", ".pkl", ".pt", ".pth", ".safetensors", ".tar")
_EXPECT_NORMALISED = ("torchvision.models.", "transformers.")

# A network, and Classifier's other arguments as far as its source knows them.
_Loaded = tuple[nn.Module, dict[str, Any]]


def load_network(
    source: str | Path | nn.Module,
    *,
    architecture: str | None = None,
    class_names: ClassNames | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    image_size: int | tuple[int, int] | None = None,
    speed: Speed | None = None,
) -> Classifier:
    """Return a classifier with its preprocessing and class names.

    A network that is built here is in eval mode. A module is held as it is, and never altered.
    Each setting that is given replaces the source's own.

    Args:
        source: A timm name; a Hugging Face id or folder of a timm model, a ViT or a DINOv2; a
            file of weights; or a module.
        architecture: The timm name of the network that a file of weights belongs to.
        class_names: The names in order, or a text or JSON file of them.
        mean: Subtracted from each channel of pixels in [0, 1].
        std: Divides each channel.
        image_size: One side, or (H, W).
        speed: As ``Classifier`` takes it.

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
    if not isinstance(source, str | Path | nn.Module):
        raise InputError(
            f"Got a {type(source).__name__} as the model. Give a name, a path or an nn.Module; "
            "load a state dict into its network first."
        )
    if isinstance(source, nn.Module):
        if architecture is not None:
            raise InputError("architecture is only for a file of weights. Leave it out here.")
        module = _unwrapped(source)
        if isinstance(module, Classifier) and not given:
            return module
        network, settings = _from_module(module, given)
    elif architecture is not None or _is_file(source):
        network, settings = _from_file(source, architecture, size)
    else:
        network, settings = _from_name(source, given)
    count = _class_count(network)
    if names is not None and count and len(names) != max(count, 2):
        outputs = f"{count} classes" if count > 1 else "one logit, for two classes, negative first"
        raise InputError(
            f"The network has {outputs}, but {len(names)} class names were given. Give one name "
            "for each class, in the order of the outputs."
        )
    return Classifier(network, **settings | given)


def _from_name(source: str | Path, given: dict[str, Any]) -> _Loaded:
    published = find_published(source)
    settings = preprocessing(published.config)
    size = given.get("image_size", settings["image_size"])
    network = published.build(published.options, None, size).eval()
    if published.guessed_preprocessing and not {"mean", "std"} <= given.keys():
        warnings.warn(
            f"Found no preprocessor_config.json for {published.name}, so the mean "
            f"{settings['mean']} and std {settings['std']} usual for its type are assumed. Give "
            "mean and std to be sure.",
            stacklevel=3,
        )
    return network, settings | _names(published.config, network)


def _from_file(path: str | Path, architecture: str | None, size: tuple[int, int] | None) -> _Loaded:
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
    network, settings = load_weights_file(path, architecture, size)
    return network.eval(), settings | _names(registered_config(architecture), network)


def _from_module(module: nn.Module, given: dict[str, Any]) -> _Loaded:
    if isinstance(module, Classifier):
        kept = ("image_size", "class_names", "crop_fraction", "interpolation", "crop_mode", "speed")
        settings = {name: getattr(module, name) for name in kept}
        settings |= {name: getattr(module, name).flatten().tolist() for name in ("mean", "std")}
        return module.network, settings
    if isinstance(config := getattr(module, "pretrained_cfg", None), dict):
        if _class_count(module) == 0:
            raise UnsupportedModelError(
                f"This {type(module).__name__} has no classifier, so it has no prediction to "
                "explain. Pass the whole model, with its head."
            )
        size = timm.models.get_model_input_config(module)["input_size"]
        return module, preprocessing(config | {"input_size": size}) | _names(config, module)
    if ("mean" in given) != ("std" in given):
        raise InputError("The module's preprocessing is unknown. Give both mean and std.")
    origins = [cls.__module__ for cls in type(module).__mro__]
    if "mean" not in given and any(origin.startswith(_EXPECT_NORMALISED) for origin in origins):
        warnings.warn(
            f"This {type(module).__name__} will get pixels in [0, 1], but such models are trained "
            "on normalised images. Give mean and std; ImageNet's are (0.485, 0.456, 0.406) and "
            "(0.229, 0.224, 0.225).",
            stacklevel=3,
        )
    return module, {}


def _unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else _unwrapped(compiled)


def _is_file(source: str | Path) -> bool:
    path = os.path.expanduser(source)  # noqa: PTH111
    return os.path.isfile(path) or (  # noqa: PTH113 (pathlib raises on a name that is too long)
        path.lower().endswith(_FILE_SUFFIXES) and not os.path.isdir(path)  # noqa: PTH112
    )


def _class_count(network: Any) -> int | None:
    """Read the head itself, since ``num_classes`` is stale once a user has replaced it."""
    if not hasattr(network, "pretrained_cfg"):
        return None
    if not hasattr(network, "get_classifier"):
        return 0 if hasattr(network, "feature_info") else None
    try:
        head = network.get_classifier()
    except (AttributeError, TypeError):
        # It looks inside a head that has been replaced by one of another shape.
        replacement = getattr(network, "head", None)
        return 0 if isinstance(replacement, nn.Identity) else None
    parameters = list((head[0] if isinstance(head, tuple | list) else head).parameters())
    return len(parameters[-1]) if parameters else 0


def _names(config: dict[str, Any], network: nn.Module) -> dict[str, Any]:
    count = _class_count(network)
    return {"class_names": published_class_names(config, count) if count else None}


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
