"""Models that timm or Hugging Face publish, by name or as modules, with their preprocessing."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from lightning_xai.core import Classifier, InputError, Task, UnsupportedModelError
from lightning_xai.core.checks import FAILURES
from lightning_xai.core.classifier import output_rows
from lightning_xai.core.freezing import frozen
from lightning_xai.core.tasks import task_in_config
from lightning_xai.models.loading.adapters import load_adapter, merge_adapters
from lightning_xai.models.loading.building import (
    PREPROCESSING,
    LoadedNetwork,
    as_size,
    assumed_colours,
    head_width,
    input_channels,
    preprocessing,
    task_setting,
)
from lightning_xai.models.loading.class_names import published_class_names
from lightning_xai.models.loading.hub import ADAPTER_CONFIG, NotTimmError, find_published
from lightning_xai.models.loading.transformers_models import (
    HEADS,
    load_transformers,
    transformers_module,
)
from lightning_xai.models.loading.zero_shot import Prompt, ZeroShot, check_zero_shot

__all__ = [
    "check_zero_shot",
    "class_count",
    "load_pretrained",
    "merge_adapters",
    "nested_task",
    "published_module",
]


def load_pretrained(
    source: str | Path,
    size: tuple[int, int] | None,
    class_names: Sequence[str] | None = None,
    prompt: Prompt | None = None,
) -> LoadedNetwork:
    """Return the network of a timm name, or of a Hugging Face id or folder."""
    try:
        published = find_published(source)
    except NotTimmError as other:
        repository = other.repository
    else:
        usual = preprocessing(published.config)["image_size"]
        network = published.build(published.options, None, size or usual).eval()
        count, channels = class_count(network) or 2, input_channels(network)
        config, stated = published.config, published.saved
        settings = preprocessing(config, channels)
        assumed = published.assumed | assumed_colours(config, channels, published.name)
        if published.repository is None:  # timm's registry knows what its weights were trained on.
            config = {"label_names": published_class_names(config, count)}
            stated = {"task": "multiclass"}
        settings |= task_setting(stated.get("pretrained_cfg", {}) | stated, count)
        if count == 1 and settings.get("task") == "regression" and config.get("label_names"):
            settings["class_names"] = config["label_names"][:1]
        floors = published.repository is not None and "architecture" not in published.saved
        return LoadedNetwork(network, settings, assumed, (), config, channels, floors)
    load = load_adapter if repository.fetch(ADAPTER_CONFIG) else load_transformers
    with repository.reading():
        return load(repository, class_names, prompt)


def published_module(
    module: Any, given: Mapping[str, Any], prompt: Prompt | None = None
) -> LoadedNetwork | None:
    """Return a module of timm or transformers with its library's settings, and None for others.

    Args:
        module: It is not altered.
        given: The ``Classifier`` arguments that the user gave.
        prompt: For a zero-shot model.
    """
    if isinstance(config := getattr(module, "pretrained_cfg", None), dict):
        return _timm_module(module, config)
    origin = str(getattr(module.forward, "__module__", ""))
    if not (origin.startswith("transformers.") and hasattr(module, "config")):
        return None
    if hasattr(module, "timm_model"):
        saved = module.config.to_dict()
        config = module.timm_model.pretrained_cfg | (saved.get("pretrained_cfg") or {})
        config |= {key: saved.get(key) for key in ("label_names", "problem_type")}
        return _timm_module(module.timm_model, config)
    normalised = "mean" in given and "std" in given
    return transformers_module(module, normalised, given.get("class_names"), prompt)


def _timm_module(module: nn.Module, config: dict[str, Any]) -> LoadedNetwork:
    """Return a timm module with the preprocessing of its ``pretrained_cfg``."""
    if (count := class_count(module)) == 0:
        raise UnsupportedModelError(
            f"This {type(module).__name__} has no classifier, so it has no prediction to "
            "explain. Pass the whole model, with its head."
        )
    inputs, channels = timm.models.get_model_input_config(module), input_channels(module)
    settings = preprocessing(config | {"input_size": inputs["input_size"]}, channels)
    assumed = dict.fromkeys(PREPROCESSING, "as in the module's pretrained_cfg")
    assumed |= assumed_colours(config, channels, "the module's pretrained_cfg")
    if inputs["fixed_input_size"]:
        del assumed["image_size"]
    return LoadedNetwork(module, settings | task_setting(config, count), assumed, config=config)


def nested_task(model: Classifier) -> Task | None:
    """Return the task of a multi-label or regression model inside a user's own module.

    It counts only if that model's head is the last layer to run. A module that picks out a single
    label's logit is a binary classifier, and has no such task.
    """
    for module in model.network.modules():
        config: Any = getattr(getattr(module, "vision_model", module), "config", None)
        if isinstance(module, ZeroShot):
            task: Task | None = module.task
        # A backbone's config says nothing of the head that a user has put on it.
        elif "ForImageClassification" in type(module).__name__ or module is model.network:
            stated = getattr(getattr(module, "config", None), "problem_type", None)
            task = task_in_config({"problem_type": stated})
        else:
            continue
        if task not in ("multilabel", "regression"):
            continue
        size = model.image_size or as_size(getattr(config, "image_size", None) or 224)
        last, outputs = _last_layer(model, size)
        holder = getattr(module, "timm_model", module)
        heads = [head for name, head in holder.named_children() if name in (*HEADS, "fc")]
        is_own = module is model.network or any(last in head.modules() for head in heads)
        if last is None or is_own:
            return None if (task, outputs) == ("multilabel", 1) else task
    return None


def _last_layer(model: Classifier, size: tuple[int, int]) -> tuple[nn.Module | None, int | None]:
    """Return the last layer in a pass that mixes features, and the number of outputs."""
    images = torch.zeros(2, model.channels, *size, device=model.device, dtype=model.dtype)
    called: list[nn.Module | None] = [None]
    try:
        with frozen(model.network), torch.no_grad(), ExitStack() as hooks:
            for layer in model.network.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    hook = layer.register_forward_hook(lambda one, *_: called.append(one))
                    hooks.enter_context(hook)
            outputs = output_rows(model.network(images), 2).shape[1]
    except (*FAILURES, InputError, TypeError):
        return None, None  # The model's own trial says what is wrong.
    return called[-1], outputs


def class_count(network: Any) -> int | None:
    """Return the size of a known network's head. ``num_classes`` can be stale."""
    if isinstance(network, ZeroShot):
        return len(network.class_names)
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
    return head_width(head[0] if isinstance(head, tuple | list) else head)
