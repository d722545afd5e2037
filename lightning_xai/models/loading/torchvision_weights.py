"""torchvision's pretrained classifiers, by names such as ``torchvision:resnet50``."""

from typing import Any

from torchvision import models

from lightning_xai.core.checks import first_line
from lightning_xai.core.errors import InputError, UnsupportedModelError, near_names
from lightning_xai.models.loading.building import LoadedNetwork
from lightning_xai.models.loading.huggingface import crop_fraction

PREFIX = "torchvision:"

_OTHER_KINDS = {
    "detection": "a detector",
    "segmentation": "a segmentation model",
    "video": "a video model",
    "optical_flow": "a model of optical flow",
    "quantization": "quantised",
}


def load_torchvision(source: str) -> LoadedNetwork:
    """Return ``torchvision:NAME`` or ``torchvision:NAME.WEIGHTS``, as its weights describe it."""
    name, _, tag = source.removeprefix(PREFIX).partition(".")
    weights = _weights(name.lower(), tag.upper() or "DEFAULT")
    try:
        network = models.get_model(name, weights=weights)
    except Exception as error:  # A download or a cached file can fail in many ways.
        raise InputError(
            f"Cannot get the weights of {source}: {first_line(error)} Check the connection, or put "
            f"{weights.url} in the folder hub/checkpoints of TORCH_HOME."
        ) from error
    steps = weights.transforms()
    (side,), (resized,) = steps.crop_size, steps.resize_size
    settings = {
        "mean": steps.mean,
        "std": steps.std,
        "image_size": (side, side),
        "crop_fraction": crop_fraction(side, resized),
        "interpolation": steps.interpolation.value,
        "class_names": weights.meta["categories"],
        "task": "multiclass",
    }
    return LoadedNetwork(network.eval(), settings, channels=3)


def _weights(name: str, tag: str) -> Any:
    for module, kind in _OTHER_KINDS.items():
        if name in models.list_models(getattr(models, module)):
            plain = name.removeprefix("quantized_")
            raise UnsupportedModelError(
                f"torchvision's {name} is {kind}, and only float classifiers of single images are "
                f"supported. Give one such as {PREFIX}{'resnet50' if plain == name else plain}."
            )
    if name not in (names := models.list_models(models)):
        raise InputError(
            f"torchvision has no classifier called {name!r}.{near_names(name, names)} "
            "torchvision.models.list_models(torchvision.models) gives every name."
        )
    choices = models.get_model_weights(name).__members__
    if tag not in choices:
        raise InputError(
            f"torchvision's {name} has no weights called {tag!r}. Give one of {', '.join(choices)}."
        )
    return choices[tag]
