"""Describing the model, explainers and metrics, so that a stored score says how it was made."""

import inspect
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_xai.core import Classifier, Explainer
from lightning_xai.core.seeding import hash_tensors
from lightning_xai.core.source import source_hash, value_hash
from lightning_xai.data import Folder, Grid, ImageDataModule, KnownAnswer, OffCentre
from lightning_xai.data.sources import TorchDataset
from lightning_xai.evaluation.names import LIBRARIES
from lightning_xai.evaluation.saved import Saved
from lightning_xai.evaluation.selection import SplitImages
from lightning_xai.evaluation.targets import TargetChoice
from lightning_xai.explainers.adapters import Function
from lightning_xai.explainers.adapters.library import LibraryMethod
from lightning_xai.explainers.wrapper import Wrapper
from lightning_xai.methods import Learned
from lightning_xai.methods.checkpoints import checkpoint_file
from lightning_xai.methods.class_paths import class_path, constructor_arguments
from lightning_xai.methods.loading import source_name
from lightning_xai.metrics import Seconds
from lightning_xai.models.identity import structure_hash, weights_hash
from lightning_xai.results import Run
from lightning_xai.results.lineage import training_hash
from lightning_xai.results.migrations import without_added_options
from lightning_xai.results.run import printable
from lightning_xai.results.spec import config_hash

# They bound memory, and change a result by rounding at most.
_INCIDENTAL = ("chunk_size",)


@dataclass(frozen=True)
class Description:
    """An explainer or a metric in plain values.

    Attributes:
        name: Its class.
        settings: All that decides its results. For a user's class, ``source`` stands for its code.
    """

    name: str
    settings: dict[str, Any]

    @property
    def key(self) -> str:
        """A name that is equal wherever the results are."""
        return config_hash([self.name, without_added_options(self.name, self.settings)])

    def stored(self) -> dict[str, Any]:
        """Return its entry in protocol.json, whose ``recipe`` is the same for every seed."""
        recipe = config_hash(
            [self.name, _unseeded(without_added_options(self.name, self.settings))]
        )
        return {"class": self.name, "settings": self.settings, "recipe": recipe}


def describe(subject: Explainer | Metric) -> Description:
    """Read an explainer's or a metric's settings from its attributes, before it is first used."""
    cls, settings = _settings(subject)
    if isinstance(subject, Function):
        settings["code"] = value_hash(subject.function, opener=_opened_with_libraries)
    if source := source_hash(cls, _opened):
        # The user's class may have a setting of that name.
        settings["source"] = [settings["source"], source] if "source" in settings else source
    return Description(class_path(cls), _plain(settings))


def _settings(subject: Explainer | Metric) -> tuple[type, dict[str, Any]]:
    """Return the class that does the work, and the values that decide its results."""
    if isinstance(subject, Learned):
        method, weights = subject.method, weights_hash(subject.method)
        settings = {name: method.hparams.get(name) for name in method.adjustable}
        settings |= {"weights": weights, "training": recipe_of(subject.source) or weights}
        return type(method), settings
    cls, attributes = type(subject), vars(subject)
    if (adapted := _adapted(subject)) is not None:
        return cls, adapted
    if cls.__module__.startswith("lightning_xai."):
        attributes = attributes | attributes.get("_modules", {})
        names = [name for name in constructor_arguments(cls) if name in attributes]
    else:
        # Nothing says under which names another's class keeps its arguments.
        # Seconds has no settings, so its attributes are those of every metric.
        inherited = vars(Seconds()) if isinstance(subject, Metric) else {}
        states = subject.metric_state if isinstance(subject, Metric) else {}
        names = [name for name in attributes if name not in inherited and name not in states]
        if isinstance(subject, Metric):
            held = {**subject._modules, **subject._parameters, **subject._buffers}
            attributes, names = attributes | held, [*names, *held]
    return cls, {name: attributes[name] for name in names if name not in _INCIDENTAL}


def _adapted(subject: object) -> dict[str, Any] | None:
    """Return the settings of an adapter, with what stands for the code or the files behind it."""
    match subject:
        case LibraryMethod():
            own = {"name": subject.name, "layer": subject.layer, "seed": subject.seed}
            return own | {"options": subject.settings, "version": subject.version}
        case Function():
            own = {"signed": subject.signed, "class_specific": subject.class_specific}
            return own | {"name": subject.title, "seed": subject.seed, "code": subject.function}
        case Saved():
            own = {"frame": subject.frame or "input"}
            own |= {"skip_other_classes": subject.skip_other_classes}
            contents = subject.contents()
            return own | {"method": contents.method, "contents": contents.digest}
    return None


def _opened(value: Any) -> Any:
    """Return the class and the settings of one of our explainers or metrics in a user's code."""
    is_ours = type(value).__module__.startswith("lightning_xai.")
    if not (is_ours and isinstance(value, Explainer | Metric)):
        return None
    cls, settings = _settings(value)
    if isinstance(value, Wrapper):  # Its base may be the very class whose code names it.
        return cls, settings
    return cls, without_added_options(class_path(cls), settings)


def _opened_with_libraries(value: Any) -> Any:
    """Also return the version of Captum or grad-cam, and all that one of their objects holds."""
    home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    for library in LIBRARIES.values():
        if str(home).partition(".")[0] == library.prefix:
            release = None
            with suppress(PackageNotFoundError):  # The import may be optional.
                release = version(library.distribution)
            if inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value):
                return release, value.__name__
            return release, type(value).__name__, getattr(value, "__dict__", None)
    return _opened(value)


def classifier_identity(
    source: str | Path | nn.Module,
    options: dict[str, Any] | None,
    model: Classifier,
    choice: TargetChoice,
) -> dict[str, str]:
    """Say which classifier this is. Its ``recipe`` is the same for its other seeds."""
    weights, structure = weights_hash(model), structure_hash(model)
    recipe = recipe_of(source)
    if recipe is None or options:
        inputs = [model.mean.flatten().tolist(), model.std.flatten().tolist()]
        outputs = None if choice.rule == "predicted" else choice.outputs
        recipe = config_hash([recipe or weights, structure, inputs, outputs])
    if model.task != "multiclass":
        recipe = config_hash([recipe, model.task])
    name = classifier_name(source)
    return {"name": name, "weights": weights, "structure": structure, "recipe": recipe}


def classifier_name(source: str | Path | nn.Module) -> str:
    """Return what a report calls the model."""
    source = source_name(source) or source
    if isinstance(source, nn.Module):
        return type(getattr(source, "network", source)).__name__
    path = Path(source)
    if path.parent.name == "checkpoints":
        return path.resolve().parents[1].name
    return path.name if path.is_absolute() else str(source)


def data_name(data: ImageDataModule) -> str:
    """Return what a report calls the data."""
    if isinstance(data, Grid):
        return f"{data.side}×{data.side} grids of {data_name(data.source)}"
    if isinstance(data, KnownAnswer):
        return f"logos on {data_name(data.source)}"
    if isinstance(data, OffCentre):
        return f"{data_name(data.source)}, off centre"
    if type(data) is Folder:
        return printable(data.root.resolve().name) or "Folder"
    if isinstance(data, TorchDataset):
        return "Dataset"
    return type(data).__name__


def recipe_of(source: object) -> str | None:
    """Return what a trained run has in common with its other seeds, if this is part of one."""
    if not isinstance(source, str | Path):
        return None
    path = Path(source).expanduser().resolve()
    run = Run(path if path.is_dir() else path.parent.parent)
    if run.config.is_file() and run.best.is_file() and checkpoint_file(path) == run.best:
        return training_hash(run)
    return None


def _plain(value: Any) -> Any:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case SplitImages():
            return value.contents
        case dict():
            return {str(name): _plain(inner) for name, inner in value.items()}
        case list() | tuple():
            return [_plain(inner) for inner in value]
        case Explainer() | Metric():
            inner = describe(value)
            return {"class": inner.name, **inner.settings}
        case Tensor():
            return hash_tensors(value).hex()[:16]
        case np.ndarray():
            return _plain(torch.tensor(value))
        case nn.Module():
            return [repr(value), weights_hash(value), structure_hash(value)]
        case set() | frozenset():
            return sorted(map(_plain, value), key=repr)
        case partial():
            return _plain([value.func, value.args, value.keywords])
    if inspect.isroutine(value) or inspect.isclass(value):
        name, source = f"{value.__module__}.{value.__qualname__}", source_hash(value, _opened)
        return f"{name} {source}" if source else name
    # The repr of a plain object is its address, which says nothing of its content.
    return source_hash(value, _opened) or repr(value)


def _unseeded(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    # A trained method's weights differ between seeds too, and its "training" stands for them.
    skipped = ("seed", "weights") if "training" in settings else ("seed",)
    return {name: _unseeded(value) for name, value in settings.items() if name not in skipped}
