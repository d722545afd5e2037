"""Taking a trained model's weights as the start of a new training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lightning_xai.core import CheckpointError, Classifier, InputError
from lightning_xai.core.errors import check_choice
from lightning_xai.data.pairing import match_classes
from lightning_xai.methods.loading import announce, load_model
from lightning_xai.models.loading.factories import is_factory
from lightning_xai.models.loading.hub import Blueprint, find_published, head_parameters
from lightning_xai.models.loading.model_files import file_kind
from lightning_xai.models.loading.weights import has_header, read_tensor_file

_OWN_LOOP = (
    "Train such a model in your own loop, where lightning_xai.methods.Mitigation also works."
)


def load_start(
    source: str | Path, architecture: str, image_size: int, options: dict[str, Any]
) -> tuple[Classifier, Blueprint | None]:
    """Return a trained classifier, and what builds its network, unless it is a file of weights."""
    for name in options:
        check_choice("A key of start_options", name, ("class_names", "mean", "std", "use_ema"))
    if is_factory(source) or file_kind(source) or str(source).startswith("torchvision:"):
        raise InputError(
            f"start_from is {source}, which is no timm network. Give a run of Classification, a "
            f"file of weights with its architecture, or a published model's name. {_OWN_LOOP}"
        )
    path, blueprint = Path(source).expanduser(), None
    is_weights = path.is_file() and not has_header(read_tensor_file(path))
    named = {"architecture": architecture} if is_weights else {}
    model, method = load_model(source, image_size=image_size, **named, **options)
    if method is None and not is_weights:
        published = find_published(source)
        blueprint = Blueprint(published.architecture, published.options)
    elif method is not None:
        settings = method.settings()
        if "finetune" not in settings:
            raise CheckpointError(
                f"start_from is {source}, a run of {type(method).__name__}. Give one of "
                "Classification."
            )
        if settings["image_size"] != image_size:
            raise InputError(
                f"{source} was trained on images of {settings['image_size']} pixels, and these "
                f"have {image_size}. Set --data.image_size {settings['image_size']}."
            )
        blueprint = Blueprint(settings["architecture"], settings["architecture_options"] or {})
    announce(model)
    return model, blueprint


def copy_weights(
    start: Classifier, model: Classifier, names: Sequence[str] | None, source: str | Path
) -> None:
    """Give a new model the weights, the normalisation and the history of a trained one.

    Args:
        start: The trained one. Of its outputs, those of the new model's classes are kept.
        model: The new one.
        names: Its classes, if they are known. Otherwise the outputs keep their order.
        source: For messages.
    """
    if start.stated_task not in (None, model.task) or start.channels != model.channels:
        raise InputError(
            f"{source} is a {start.task} model with channels={start.channels}, and the data is "
            f"{model.task} with channels={model.channels}. Give data of the model's kind."
        )
    weights = start.state_dict()
    if names and start.class_names and list(names) != list(start.class_names):
        if model.task == "regression":
            raise InputError(
                f"{source} predicts {list(start.class_names)}, and the data has {list(names)}. "
                "Give the same targets in that order, as keep_labels does."
            )
        rows, head = match_classes(names, start.class_names), set(head_parameters(start))
        weights |= {name: one[rows] for name, one in start.named_parameters() if one in head}
    ours = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    for name in ours | weights:
        theirs = tuple(weights[name].shape) if name in weights else "absent"
        if ours.get(name) != theirs:
            raise CheckpointError(
                f"The weights in {source} do not fit this training: {name} is {theirs} there and "
                f"{ours.get(name, 'absent')} here. Give data with the model's classes, or name its "
                f"outputs as class_names in start_options."
            )
    with torch.no_grad():
        model.load_state_dict(weights)
    model.history = start.history
