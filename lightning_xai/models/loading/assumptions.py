"""Saying what was taken for granted about a model, in a sentence for each setting."""

from collections.abc import Collection, Iterable, Mapping

from lightning_xai.core.classifier import Classifier

#: The settings that say how a model's images are prepared.
PREPROCESSING = ("mean", "std", "image_size", "crop")

# A sentence is known by its subject.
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


def assume(model: Classifier, reasons: Mapping[str, str]) -> None:
    """Add a sentence for each of these settings, with its value and the reason for it.

    Example:
        >>> from torch import nn
        >>> model = Classifier(nn.Flatten(), image_size=(32, 32))
        >>> assume(model, {"image_size": "as for CIFAR"})
        >>> model.assumptions
        ('The image size is assumed to be 32×32, as for CIFAR. If it is not, give image_size.',)
    """
    sentences = {
        name: _sentence(model, name, reasons[name]) for name in _SUBJECTS if name in reasons
    }
    if {"mean", "std"} <= reasons.keys() and not model.mean.any() and (model.std == 1).all():
        sentences |= {"mean": _UNNORMALISED, "std": _UNNORMALISED}
    model.assumptions = tuple(dict.fromkeys([*sentences.values(), *model.assumptions]))


def settle(model: Classifier, settings: Collection[str]) -> None:
    """Drop what was assumed about settings that the user has given."""
    starts = [f"{subject} " for name, subject in _SUBJECTS.items() if name in settings]
    starts += [_UNNORMALISED] * ("mean" in settings or "std" in settings)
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
    share = f"the central {100 * model.crop_fraction:.3g}% of " * (model.crop_fraction < 1)
    return f"{share}{shape}, with a {model.interpolation} filter"


def _numbers(values: Iterable[float]) -> str:
    return f"({', '.join(f'{value:.4g}' for value in values)})"
