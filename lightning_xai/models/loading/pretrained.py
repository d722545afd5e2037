"""Models that timm or Hugging Face publish, by name or as modules, with their preprocessing."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import timm
from torch import nn

from lightning_xai.core import UnsupportedModelError
from lightning_xai.core.checks import check_task
from lightning_xai.models.loading import huggingface
from lightning_xai.models.loading.building import (
    PREPROCESSING,
    LoadedNetwork,
    preprocessing,
)
from lightning_xai.models.loading.class_names import (
    published_class_names,
)
from lightning_xai.models.loading.hub import Repository, find_published

# Processors with these do more to the colours than a mean and a std can.
_OTHER_COLOURS = ("do_flip_channel_order", "include_top", "rescale_offset")


def load_pretrained(
    source: str | Path,
    size: tuple[int, int] | None,
    class_names: Sequence[str] | None = None,
    prompt: str | None = None,
) -> LoadedNetwork:
    """Return the network of a timm name, or of a Hugging Face id or folder."""
    published = find_published(source)
    settings = preprocessing(published.config)
    network = published.build(published.options, None, size or settings["image_size"]).eval()
    count = class_count(network) or 2
    check_task(published.saved, published.name, count)
    config = published.config
    if published.repository is None:  # timm's registry knows what its own weights were trained on.
        config = {"label_names": published_class_names(config, count)}
    return LoadedNetwork(network, settings, dict(published.assumed), config=config)


def timm_module(module: nn.Module, config: dict[str, Any]) -> LoadedNetwork:
    """Return a timm module with the preprocessing of its ``pretrained_cfg``."""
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
    return LoadedNetwork(module, settings, assumed, config=config)


def transformers_module(module: Any, normalised: bool) -> LoadedNetwork:
    """Return a transformers module with the preprocessing of the place that it came from."""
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


def _width(head: nn.Module) -> int:
    parameters = list(head.parameters())
    return len(parameters[-1]) if parameters else 0
