"""Building timm networks from a name and plain options."""

import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import timm
import torch
from torch import Tensor, nn

from lightning_xai.core.checks import first_line
from lightning_xai.core.errors import InputError, near_names
from lightning_xai.core.tasks import Task, task_in_config

CLASS_AND_MEAN = "token+avg"
"""A ``global_pool`` of our own for ViTs: the class token beside the mean patch, as in DINOv2."""

#: The settings that say how a model's images are prepared.
PREPROCESSING = ("mean", "std", "image_size", "crop")

# These reach files or the network, make something other than a classifier, or have a setting.
_RESERVED = re.compile(
    r"pretrained(?!_window_sizes).*|checkpoint_path|cache_dir|model_.*|variant|kwargs_filter|pruned"
    r"|features_only|feature_.*|scriptable|exportable|no_jit|device|dtype|in_chans|num_classes"
    r"|img_size"
)
_RESIZABLE_FAMILIES = ("vision_transformer", "deit", "eva")


@dataclass
class LoadedNetwork:
    """A network, and what its source says about it.

    Attributes:
        network: With its weights.
        settings: ``Classifier``'s other arguments.
        assumed: For each setting that the source does not state, why it has its value.
        notes: Sentences on anything else that was assumed.
        config: A timm ``pretrained_cfg`` whose class names may be the network's.
        channels: How many channels its images have, if the source proves it.
        floors_crop: As ``Classifier.floors_crop``.
    """

    network: nn.Module
    settings: dict[str, Any]
    assumed: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    config: dict[str, Any] = field(default_factory=dict)
    channels: int | None = None
    floors_crop: bool = False


class ClassAndMeanPool(nn.Module):
    """Joins the class token and the mean of the patch tokens: (B, N, D) to (B, 2D)."""

    def __init__(self, num_prefix_tokens: int) -> None:
        super().__init__()
        self.num_prefix_tokens = num_prefix_tokens

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the pooled features."""
        return torch.cat([tokens[:, 0], tokens[:, self.num_prefix_tokens :].mean(1)], dim=1)


def registered_config(architecture: str) -> dict[str, Any]:
    """Return the ``pretrained_cfg`` of a name in timm's registry, and refuse any other name."""
    plain = isinstance(architecture, str) and re.fullmatch(r"[\w.-]+", architecture)
    if not plain or not timm.is_model(architecture):
        raise InputError(
            f"timm has no architecture called {architecture!r}."
            f"{near_names(str(architecture).partition('.')[0], timm.list_models())} "
            "timm.list_models() gives every name."
        )
    try:
        config = timm.models.get_pretrained_cfg(architecture)
    except RuntimeError:
        name = architecture.partition(".")[0]
        tagged = timm.list_models(f"{name}.*", include_tags=True)
        hint = near_names(architecture, tagged) or f" Give {' or '.join([name, *tagged[:3]])}."
        raise InputError(f"timm has no weights called {architecture!r}.{hint}") from None
    return (config or timm.models.PretrainedCfg()).to_dict()


def build_network(
    architecture: str,
    options: Mapping[str, Any],
    num_classes: int,
    image_size: tuple[int, int],
    weights: Mapping[str, Any] | None = None,
    channels: int = 3,
) -> nn.Module:
    """Build a timm network, in training mode, and prove that it takes images of this size.

    Args:
        architecture: A name in timm's registry.
        options: Plain values for its constructor. Two are our own: ``layer_norm_eps``, and
            ``global_pool="token+avg"``.
        num_classes: The number of outputs.
        image_size: (H, W).
        weights: A ``pretrained_cfg`` that says where weights are. Without one, the weights are
            random and nothing is read or downloaded.
        channels: Of the images. timm adapts a pretrained first layer: it sums its filters for one
            channel, and repeats them for several.
    """
    check_options(options)
    usual = tuple(registered_config(architecture)["input_size"][-2:])
    arguments = _size_arguments(architecture, image_size) | dict(options, num_classes=num_classes)
    wanted = f"images of {image_size[0]}×{image_size[1]}"
    if channels != 3:
        arguments["in_chans"], wanted = channels, f"{channels}-channel {wanted}"
    if options:
        wanted += f" with the options {dict(options)}"
    try:
        network = _create(architecture, arguments, weights)
    except Exception as error:  # timm's constructors fail in many ways on values that do not fit.
        raise InputError(_diagnosis(architecture, arguments, options, wanted, error)) from error
    # Some constructors, such as Swin's, accept any keyword and drop those that they don't know.
    unlisted = sorted(options.keys() - _option_names(network))
    if unlisted and _attempt(architecture, arguments | {"no_such_option": 0}) is not None:
        raise InputError(_unknown_option(architecture, unlisted[0], network))
    if options or image_size != usual or channels != 3:
        try:
            with torch.no_grad():
                network.eval()(torch.zeros(1, channels, *image_size))
        except Exception as error:
            raise InputError(
                f"{architecture} cannot take {wanted}: {first_line(error)} Its usual size is "
                f"{usual[-1]}; a size must be a multiple of any patch or window, and large enough "
                "for every stage."
            ) from error
    stored = (weights or {}).get("input_size", [channels])[0]
    if channels not in (1, stored) and _first_layer_width(network) != channels:
        # timm would give such a layer random weights.
        raise InputError(
            f"The pretrained first layer of {architecture} cannot be adapted to {channels} "
            "channels. Choose another architecture, or use random weights."
        )
    return network.train()


def preprocessing(config: Mapping[str, Any], channels: int = 3) -> dict[str, Any]:
    """Return ``Classifier``'s preprocessing arguments from a ``pretrained_cfg``."""
    config = timm.models.PretrainedCfg().to_dict() | dict(config)
    return {
        "mean": for_channels(config["mean"], channels),
        "std": for_channels(config["std"], channels),
        "image_size": tuple(config["input_size"][-2:]),
        "crop_fraction": config["crop_pct"],
        "interpolation": config["interpolation"],
        "crop_mode": config["crop_mode"] or "center",
    }


def for_channels(values: Sequence[float], channels: int) -> Sequence[float]:
    """Return a mean or a std for this many channels. As in timm, others' values are averaged.

    Example:
        >>> for_channels((0.25, 0.5, 0.75), 2)
        (0.5, 0.5)
    """
    if len(values) == channels:
        return values
    return (sum(values) / len(values),) * channels


def assumed_colours(config: Mapping[str, Any], channels: int, source: str) -> dict[str, str]:
    """Return why the mean and std have their values, if a config has them for other channels."""
    counts = {name: len(config.get(name) or "rgb") for name in ("mean", "std")}
    return {
        name: f"the average of the {count} values for {source}, since the network takes {channels}"
        for name, count in counts.items()
        if count not in (1, channels)
    }


def input_channels(network: nn.Module, weights: Mapping[str, Tensor] | None = None) -> int:
    """Return the channels that a timm network takes, or that it would take with these weights.

    The first layer decides, since users replace it and leave the network's own record stale.
    """
    stated = int(timm.models.get_model_input_config(network)["input_size"][0])
    own = _first_layer_width(network)
    if weights is not None:
        stored = _first_layer_width(network, weights)
        return max(1, stated * stored // own) if own and stored else stated
    # TResNet folds blocks of pixels into channels before its first layer.
    folds = any(type(module).__name__ == "SpaceToDepth" for module in network.modules())
    return own if own and not folds else stated


def _first_layer_width(network: nn.Module, weights: Mapping[str, Tensor] | None = None) -> int:
    names = timm.models.get_model_input_config(network)["first_conv"] or ""
    key = f"{names if isinstance(names, str) else names[0]}.weight"
    weight = (dict(network.named_parameters()) if weights is None else weights).get(key)
    return weight.shape[1] if weight is not None and weight.ndim == 4 else 0


def head_width(head: nn.Module) -> int:
    """Return the number of outputs of a head's last layer, or 0 if it has no weights."""
    head = getattr(head, "base_layer", head)  # A LoRA layer ends in its adapter's weights.
    parameters = list(head.parameters())
    return len(parameters[-1]) if parameters else 0


def task_setting(config: Mapping[str, Any], outputs: int | None) -> dict[str, Task]:
    """Return ``Classifier``'s task argument, if a model's stored settings state one.

    The single logit of a multi-label model is an ordinary binary classifier.
    """
    task = task_in_config(config)
    return {} if task is None or (task == "multilabel" and outputs == 1) else {"task": task}


def as_size(image_size: Any) -> tuple[int, int]:
    """Return (H, W) from one side or two.

    Example:
        >>> as_size(32), as_size([32, 48])
        ((32, 32), (32, 48))
    """
    sides = image_size if isinstance(image_size, tuple | list) else (image_size, image_size)
    if len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides):
        raise InputError(f"image_size is {image_size!r}. Give a whole number of pixels above 0.")
    return sides[0], sides[1]


def check_options(options: Mapping[str, Any]) -> None:
    """Refuse options that are not plain values, or that do more than shape the network."""

    def plain(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(plain, value))
        if isinstance(value, dict):
            return all(map(plain, value.items()))
        return value is None or isinstance(value, bool | int | float | str)

    if not isinstance(options, Mapping):
        raise InputError(f"The options are {options!r}. Give a mapping, such as {{'depth': 4}}.")
    for name, value in options.items():
        if not isinstance(name, str) or _RESERVED.fullmatch(name):
            raise InputError(
                f"{name!r} is not allowed among an architecture's options, which only shape the "
                "network. Remove it; the size, channels, classes and weights have other settings."
            )
        if not plain(value):
            raise InputError(
                f"The option {name!r} is {value!r}, which a checkpoint cannot store safely. Give "
                "numbers, strings or lists of them, such as act_layer='gelu'."
            )


def _size_arguments(architecture: str, image_size: tuple[int, int]) -> dict[str, Any]:
    config = registered_config(architecture)
    arguments: dict[str, Any] = {}
    family = timm.models.model_entrypoint(architecture).__module__.rpartition(".")[2]
    usual = image_size == tuple(config["input_size"][-2:])
    # timm passes a fixed network its usual size itself.
    needs_size = not usual if config.get("fixed_input_size") else family in _RESIZABLE_FAMILIES
    if needs_size:
        # Some constructors take only one side.
        arguments["img_size"] = image_size[0] if image_size[0] == image_size[1] else image_size
    if family in _RESIZABLE_FAMILIES:
        # A few ViTs are trained at a size that their patch does not divide, and so stay fixed.
        patch = re.search(r"patch(\d+)", architecture)
        arguments["dynamic_img_size"] = not (usual and patch and image_size[0] % int(patch[1]))
    return arguments


def _create(
    architecture: str, arguments: Mapping[str, Any], weights: Mapping[str, Any] | None = None
) -> nn.Module:
    arguments = dict(arguments)
    eps = arguments.pop("layer_norm_eps", None)
    joins_mean = arguments.get("global_pool") == CLASS_AND_MEAN
    if joins_mean:
        arguments["global_pool"] = "token"
    config = None if weights is None else dict(weights)
    network: Any = timm.create_model(architecture, config is not None, config, **arguments)
    if joins_mean:
        network.global_pool, network.pool_include_prefix = CLASS_AND_MEAN, True
        network.attn_pool = ClassAndMeanPool(network.num_prefix_tokens)
        network.head_hidden_size = 2 * network.embed_dim
        network.head = nn.Linear(network.head_hidden_size, network.num_classes)
    for module in network.modules():
        if eps is not None and isinstance(module, nn.LayerNorm):
            module.eps = float(eps)
    return network


def _attempt(architecture: str, arguments: Mapping[str, Any]) -> nn.Module | None:
    with suppress(Exception):
        return _create(architecture, arguments)
    return None


def _diagnosis(
    name: str, arguments: dict[str, Any], options: Mapping[str, Any], wanted: str, error: Exception
) -> str:
    """Say why an architecture could not be built: its options, its size, or else its weights."""
    unknown = re.search(r"unexpected keyword argument '(.+?)'", str(error))
    if unknown and unknown[1] in options:
        return _unknown_option(name, unknown[1], _attempt(name, {}))
    if fixed := re.search(r"multiple values for .*argument '(.+?)'", str(error)):
        return (
            f"timm does not let {name} change its {fixed[1]!r}. Keep the usual value, or choose "
            "another architecture."
        )
    if _attempt(name, arguments) is None:
        return f"Cannot build {name} for {wanted}: {first_line(error)} Check the size and options."
    if "state_dict" in str(error):
        return (
            f"The pretrained weights of {name} do not fit {wanted}: {first_line(error)} Keep its "
            "usual shape, or use random weights."
        )
    return (
        f"Cannot get the pretrained weights of {name}: {first_line(error)} Check the connection "
        "and HF_HUB_OFFLINE, or give a weights file, or train from random weights."
    )


def _option_names(network: nn.Module | None) -> set[str]:
    classes = [cls for cls in type(network).__mro__ if cls.__module__.startswith("timm.")]
    names = {name for cls in classes for name in inspect.signature(cls).parameters}
    names = {name for name in names if not _RESERVED.fullmatch(name)}
    return (names - {"args", "kwargs"}) | {"layer_norm_eps"}


def _unknown_option(architecture: str, name: str, network: nn.Module | None) -> str:
    names = sorted(_option_names(network))
    hint = near_names(name, names) or f" Its options include {', '.join(names)}."
    return f"{architecture} has no option {name!r}.{hint}"
