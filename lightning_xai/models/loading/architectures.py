"""Classifiers to train, and the plain description from which each is built again."""

from typing import Any, NamedTuple

from torch import nn

from lightning_xai.core import Classifier, UnsupportedModelError
from lightning_xai.core.errors import check_int
from lightning_xai.models.loading.building import (
    as_size,
    build_network,
    check_options,
    preprocessing,
)
from lightning_xai.models.loading.hub import find_published


class Blueprint(NamedTuple):
    """What builds the network again, in values that a checkpoint can store safely.

    Attributes:
        architecture: A name in timm's registry.
        options: Plain values for its constructor.
    """

    architecture: str
    options: dict[str, Any]


def create_classifier(
    architecture: str,
    *,
    num_classes: int,
    image_size: int,
    pretrained: bool = False,
    options: dict[str, Any] | None = None,
) -> tuple[Classifier, Blueprint]:
    """Return a classifier in training mode, and its blueprint.

    Args:
        architecture: A timm name, or a Hugging Face id or folder of a timm model, ViT or DINOv2.
        num_classes: The head is new, unless a pretrained one has this many classes.
        image_size: The side of the images, in pixels.
        pretrained: Whether to start from the published weights.
        options: Plain values for timm's constructor, such as ``depth`` or ``drop_path_rate``.

    Example:
        >>> model, blueprint = create_classifier(
        ...     "vit_tiny_patch16_224", num_classes=5, image_size=32, options={"depth": 1}
        ... )
        >>> blueprint
        Blueprint(architecture='vit_tiny_patch16_224', options={'depth': 1})
    """
    check_int("num_classes", num_classes)
    size = as_size(image_size)
    check_options(options or {})
    published = find_published(architecture)
    blueprint = Blueprint(published.architecture, published.options | dict(options or {}))
    if pretrained:
        network = published.build(blueprint.options, num_classes, size)
    else:
        network = build_network(blueprint.architecture, blueprint.options, num_classes, size)
    return Classifier(network, **preprocessing(published.config) | {"image_size": size}), blueprint


def head_parameters(model: Classifier) -> list[nn.Parameter]:
    """Return the parameters of the final classification layer; a distilled model has two."""
    network: Any = model.network
    if not hasattr(network, "get_classifier"):
        raise UnsupportedModelError(
            f"Cannot tell which layer of a {type(network).__name__} is its head. Give it a "
            "get_classifier() method, as timm's models have, or train the whole network."
        )
    found = network.get_classifier()
    heads = list(found) if isinstance(found, tuple | list) else [found]
    # get_classifier leaves out the second head of some distilled models.
    heads += [module for name, module in network.named_modules() if name.endswith("head_dist")]
    return list(nn.ModuleList(heads).parameters())
