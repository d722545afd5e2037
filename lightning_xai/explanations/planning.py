"""From what the user asked for to a model, methods and targets that are known to fit together."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from lightning_xai.core import Classifier, Explainer, InputError
from lightning_xai.core.explainer import base_method, layers_of
from lightning_xai.core.freezing import copied
from lightning_xai.core.hardware import usable_device
from lightning_xai.data.inputs import InputImage
from lightning_xai.evaluation import registry
from lightning_xai.evaluation.registry import Entry, Given, NamedExplainer, build_explainer
from lightning_xai.explainers import VAR
from lightning_xai.explanations.images import common_size
from lightning_xai.methods.class_paths import trusting
from lightning_xai.methods.loading import load_model, source_name
from lightning_xai.models.loading.sources import drop_assumptions

Target: TypeAlias = int | str
GivenTargets: TypeAlias = (
    Target | Sequence[Target] | Sequence[Sequence[Target]] | np.ndarray | Tensor
)

# The methods that pass each image through the network once, or not at all.
_ONE_PASS = (
    *("gradcam", "gradcam++", "layercam", "hirescam", "finercam", "fusedcam", "guidedgradcam"),
    *("saliency", "ixg", "gbp", "random", "centre", "edges"),
)
# Fusing and its trial take as long as about ten passes, and then save a third of each.
_FEW_PASSES = 16


def model_and_methods(
    source: str | Path | nn.Module | None,
    given: Given[Explainer] | None,
    options: Mapping[str, Any],
    device: str | torch.device | None,
    images: list[InputImage],
) -> tuple[Classifier, list[NamedExplainer], dict[str, str]]:
    """Return a classifier whose settings may be changed, methods that fit it, and facts about it.

    A method's name is checked before the model is loaded, which may take a download.

    Args:
        source: The model. By default, the run that is given as a method.
        given: The methods. By default a run's own maps, or else a good method for the model.
        options: For ``load_classifier``.
        device: By default a module stays where it is, and another model goes to the best device.
        images: Those to explain. For a few passes, the network's layers are not fused.
    """
    entries = {(e.title(e.text), e.text, id(e.instance)): e for e in registry.read_entries(given)}
    is_module = not isinstance(source, str | Path | None)
    # A DiffMask or an AHA may load the factory or the file that the user gives as the model.
    with trusting([source_name(source)], is_module or bool(options.get("trust_code"))):
        methods = [build_explainer(entry) for entry in entries.values() if entry.text != "all"]
    place = None if is_module and device is None else usable_device(device or "auto")
    model, run, source = _load(source, methods, options)
    if place is not None and model.device != place:
        model = (copied(model) if is_module else model).to(place)
    if len(methods) < len(entries):
        named = {method.name for method in methods}
        others = [name for name in registry.fitting_names(model) if name not in named]
        methods += [build_explainer(Entry(name)) for name in others]
    if not methods and hasattr(run, "attribute") and not is_module:
        methods = [registry.learned_explainer(str(source))]
    if not methods:
        default = registry.default_name(model, model.image_size or common_size(images))
        methods = [build_explainer(Entry(default))]
    registry.by_title("methods", [(method.title, method) for method in methods])
    for method in methods:
        registry.require_fit(method, model)
    model, one_pass = copy.copy(model), tuple(registry.EXPLAINERS[name] for name in _ONE_PASS)
    layers = [one for method in methods for one in layers_of(method.explainer)]
    single = all(type(one) in (*one_pass, VAR) for one in layers)
    if single and len(images) * len(methods) <= _FEW_PASSES:
        model.speed = "plain"
    name, where = source_name(source) or type(model.network).__name__, str(model.device)
    if model.device.type == "cuda":
        where += f" ({torch.cuda.get_device_name(model.device)})"
    elif where == "cpu" and device in (None, "auto") and not is_module:
        where += f", because torch {torch.__version__} finds no GPU that it can use"
    return model, methods, {"Model": name, "Device": where}


def _load(
    source: Any, methods: list[NamedExplainer], options: Mapping[str, Any]
) -> tuple[Classifier, nn.Module | None, Any]:
    """Return the model, its trained method if any, and its source, which a method may supply."""
    runs = [run for m in methods if (run := registry.as_learned(base_method(m.explainer)))]
    if source is None and not runs:
        raise InputError(
            "Name the model with --model (in Python, model): a timm name, say, or a run folder."
        )
    source = str(runs[0].source) if source is None else source
    # The model gets the size at which DiffMask or AHA knows it, so that both see one image.
    learned_size = next((run.method.model.image_size for run in runs if not run.own_network), None)
    options = {**options, "image_size": options.get("image_size") or learned_size}
    # A run that a method holds, with its settings as they were trained, is not read again.
    held = (run.method for run in runs if str(run.source) == str(source) and not run.settings)
    return *load_model(next(held, source), **options), source


def input_size(model: Classifier, images: list[InputImage], crop: bool) -> tuple[int, int]:
    """Return the (H, W) that the model sees. Without a crop, nothing is assumed about one."""
    size = model.image_size or common_size(images)
    if size is None:
        raise InputError(
            "The model does not state the size of its images. Give --image_size (in Python, give "
            "image_size to load_classifier)."
        )
    if not crop:
        drop_assumptions(model, ["crop"])
    elif model.crop_mode == "border":
        raise InputError(
            "This model is usually tested on padded images, and has no centre crop. Leave out "
            "resize, and it sees the whole image."
        )
    return size


def select_targets(
    given: GivenTargets | None, model: Classifier, methods: list[NamedExplainer], images: int
) -> list[list[int]] | None:
    """Return the classes to explain in each image, or ``None`` for each image's top class."""
    rows = _target_rows(given, images)
    table = [list(dict.fromkeys(_class_index(target, model) for target in row)) for row in rows]
    if len({len(row) for row in table}) > 1:
        raise InputError("Give the same number of different targets for each image.")
    for method in methods:
        if method.explainer.contrasts_targets and len(table[0]) < 2:
            raise InputError(f"{method.title} contrasts the targets. Give two or more targets.")
    if not table[0]:
        return None
    if not any(method.explainer.class_specific for method in methods):
        raise InputError(
            f"Targets would do nothing: {', '.join(method.title for method in methods)} gives one "
            "map for every class. Leave them out, or add a method such as gradcam."
        )
    return table if len(table) == images else table * images


def _target_rows(given: Any, images: int) -> list[list[Any]]:
    """Return one row of targets for all images, or a row for each."""
    if isinstance(given, np.ndarray | Tensor):
        if given.ndim == 1 and len(given) > 1 and images > 1:
            raise InputError(
                f"Targets of shape ({len(given)},) can be read in two ways. For one class in each "
                "image, give targets[:, None]. For all of them in every image, give "
                "targets.tolist()."
            )
        given = given.tolist()
    if given is None:
        return [[]]
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not (items and all(isinstance(item, list | tuple) for item in items)):
        return [items]
    if len(items) != images:
        raise InputError(
            f"Got {len(items)} lists of targets for {images} images. Give a list for each image, "
            "or one flat list for all."
        )
    return [list(row) for row in items]


def _class_index(target: Any, model: Classifier) -> int:
    """Read an index or a name. In a text, ``index:`` or ``name:`` before it says which."""
    if isinstance(target, np.generic | Tensor):
        target = target.tolist()
    if type(target) not in (int, str):
        raise InputError(f"Got {target!r} as a target. Give a class's index or its name.")
    text = target if isinstance(target, str) else f"index:{target}"
    if text.startswith("name:"):
        return model.class_index(text.removeprefix("name:"))
    if not re.fullmatch(r"(index:)?-?\d+", text):
        return model.class_index(text)
    index, names = int(text.removeprefix("index:")), model.class_names
    if names is None:
        return index
    named = names.index(text) if text in names else None
    if not 0 <= index < len(names):
        if named is not None:
            return named
        raise InputError(f"Target {index} is out of range. Give 0 to {len(names) - 1}, or a name.")
    if named not in (None, index):
        raise InputError(
            f"{text} is both the name of class {named} and the index of class {names[index]!r}. "
            f"Give name:{text} or index:{text}."
        )
    return index
