"""What can be told about a user's module from the library that built it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from lightning_xai.core.errors import UnsupportedModelError
from lightning_xai.models.loading import huggingface
from lightning_xai.models.loading.building import PREPROCESSING, LoadedNetwork, preprocessing
from lightning_xai.models.loading.class_names import published_class_names
from lightning_xai.models.loading.hub import Repository

_UNSTATED = "since a module does not state it"
# Processors with these do more to the colours than a mean and a std can.
_OTHER_COLOURS = ("do_flip_channel_order", "include_top", "rescale_offset")


def describe_module(module: nn.Module, normalised: bool) -> LoadedNetwork:
    """Return a module with its library's preprocessing, which its training may not have followed.

    Args:
        module: Any network. One with a ``forward`` of the user's own may normalise by itself.
        normalised: Whether the user gives the mean and the std.
    """
    if isinstance(config := getattr(module, "pretrained_cfg", None), dict):
        return _timm_module(module, config)
    origin = str(getattr(module.forward, "__module__", ""))
    if origin.startswith("transformers.") and hasattr(module, "config"):
        return _transformers_module(module, normalised)
    if not origin.startswith("torchvision.models."):
        return LoadedNetwork(module, {}, dict.fromkeys(("mean", "std", "crop"), _UNSTATED))
    settings: dict[str, Any] = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
    if isinstance(side := getattr(module, "image_size", None), int):
        settings["image_size"] = (side, side)
    assumed = dict.fromkeys(("mean", "std"), "as for torchvision's weights")
    return LoadedNetwork(module, settings, assumed | {"crop": _UNSTATED})


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the network inside any ``DataParallel`` and ``torch.compile``."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else unwrapped(compiled)


def class_count(network: Any) -> int | None:
    """Return the size of a timm network's head. ``num_classes`` is stale once it is replaced."""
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
    return _width(head[0] if isinstance(head, tuple | list) else head)


def name_classes(described: LoadedNetwork, config: dict[str, Any]) -> None:
    """Give a timm network the names in a ``pretrained_cfg``, if its head has their number."""
    count = class_count(described.network)
    if count and (names := published_class_names(config, count)):
        described.settings["class_names"] = names
        if not config.get("label_names"):
            described.assumed["class_names"] = f"ImageNet's, since the head has {count:,} outputs"


def _timm_module(module: nn.Module, config: dict[str, Any]) -> LoadedNetwork:
    if class_count(module) == 0:
        raise UnsupportedModelError(
            f"This {type(module).__name__} has no classifier, so it has no prediction to "
            "explain. Pass the whole model, with its head."
        )
    inputs = timm.models.get_model_input_config(module)
    settings = preprocessing(config | {"input_size": inputs["input_size"]})
    assumed = dict.fromkeys(PREPROCESSING, "as in the module's pretrained_cfg")
    if inputs["fixed_input_size"]:
        del assumed["image_size"]
    described = LoadedNetwork(module, settings, assumed)
    name_classes(described, config)
    return described


def _transformers_module(module: Any, normalised: bool) -> LoadedNetwork:
    config, processor = module.config.to_dict(), _processor(module.config.name_or_path)
    if not normalised and (other := next(filter(processor.get, _OTHER_COLOURS), None)):
        raise UnsupportedModelError(
            f"The image processor of this {type(module).__name__} has {other}, which a mean and "
            "a std cannot express. Wrap the model in a module that takes RGB pixels in [0, 1] "
            "and prepares them itself."
        )
    settings = preprocessing(huggingface.convert_preprocessing(config, processor))
    reason = f"as in {module.config.name_or_path}" if processor else "as is usual for its type"
    assumed = dict.fromkeys(PREPROCESSING, reason)
    if not (processor or config.get("image_size")):
        del settings["image_size"], assumed["image_size"]
    names, head = huggingface.convert_labels(config), getattr(module, "classifier", None)
    if names and isinstance(head, nn.Module) and len(names) == _width(head) > 1:
        settings["class_names"] = names
    return LoadedNetwork(module, settings, assumed)


def _processor(name: str) -> dict[str, Any]:
    """Return the preprocessor_config.json in the place from which a model was loaded, if any."""
    is_local = bool(name) and Path(name).is_dir()
    with suppress(ValueError):
        # A folder that is gone can look like an id, and must not be sent to the Hub.
        if is_local or huggingface_hub.try_to_load_from_cache(name, "config.json"):
            return Repository(name, is_local).json("preprocessor_config.json") or {}
    return {}


def _width(head: nn.Module) -> int:
    parameters = list(head.parameters())
    return len(parameters[-1]) if parameters else 0
