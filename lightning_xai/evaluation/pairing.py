"""Fitting the data to a model, and refusing, before any work, the pairings that cannot work."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import nn
from torchmetrics import Metric

from lightning_xai.core import Classifier, Explainer, InputError
from lightning_xai.core.explainer import base_method
from lightning_xai.core.runner import frozen_eval
from lightning_xai.core.tasks import TASK_WORDS
from lightning_xai.data import Grid, ImageDataModule, as_datamodule
from lightning_xai.data.splits import Split
from lightning_xai.data.transforms import library_of
from lightning_xai.evaluation.targets import TargetRule
from lightning_xai.methods import Learned
from lightning_xai.methods.loading import explained_classifier, load_model
from lightning_xai.metrics.base import ImageMetric
from lightning_xai.metrics.calling import arguments
from lightning_xai.models.loading.sources import drop_assumptions
from lightning_xai.models.loading.zero_shot import ZeroShot

_MAX_SHOWN = 4

Data = TypeVar("Data", bound=ImageDataModule)


def load_pair(
    source: str | Path | nn.Module,
    images: Any,
    split: Split = "test",
    options: dict[str, Any] | None = None,
) -> tuple[Classifier, ImageDataModule]:
    """Return :func:`match_preprocessing` of a model and data, as Python's users give them.

    The ``options`` are a command's ``classifier_options``, which come with a data module.
    """
    if isinstance(images, ImageDataModule):
        model, data = source, images.for_evaluation() if split == "test" else images
    else:
        # Only match_preprocessing copies a user's network.
        is_own = isinstance(source, nn.Module)
        model = load_model(source)[0] if is_own else explained_classifier(source, None, None)
        data = as_datamodule(images, model, split)
    data.prepare_data()
    return match_preprocessing(model, data, options)


def match_preprocessing(
    classifier: str | Path | nn.Module, data: Data, options: dict[str, Any] | None
) -> tuple[Classifier, Data]:
    """Return a private copy of a classifier, and the data as that classifier expects it.

    The data's splits and its scaling of scans follow the classifier's ``history``.
    What the data's options say about its view holds. Whatever neither they nor the classifier say
    is added to the classifier's ``assumptions``.
    """
    given = (data.source if isinstance(data, Grid) else data).given_view
    sized = "image_size" in given
    model = explained_classifier(classifier, data.image_size if sized else None, options)
    model, data = match_task(model, data)
    data, own, assumed = data.framed_for(model).for_history(model.history), model.image_size, []
    if own != (data.image_size, data.image_size):
        earlier = model.assumptions
        model, data = match_task(explained_classifier(classifier, data.image_size, options), data)
        # A size that was only assumed is not known any better for being passed on.
        assumed += [text for text in earlier if text not in model.assumptions]
    if model.stated_task is None:
        # The trial finds a final sigmoid, which states the task as surely as the user can.
        with frozen_eval(model, (data.image_size, data.image_size)):
            pass
        if model.task != "multiclass":
            model, data = match_task(model, data)
    if own is None:
        assumed.append(
            f"The model's image size is unknown, so it sees {data.image_size} pixels. If it was "
            "trained on another size, give image_size."
        )
    if model.crop_mode == "border" and given.keys() <= {"image_size"}:
        raise InputError(
            "The model was published for padded images, and a dataset can only crop or squash. "
            "Pad your files to squares, or accept another view, and give the data's resize."
        )
    if given.keys() - {"image_size"}:
        drop_assumptions(model, ["crop"])
    model.assumptions = (*model.assumptions, *assumed)
    return model, data.resized_by(library_of(model))


def match_task(model: Classifier, data: Data) -> tuple[Classifier, Data]:
    """Give a private model that states no task that of the labels, and refuse two that conflict."""
    # SigLIP's sigmoids are all low, so it is judged by its top class wherever the labels allow.
    data = data.for_task(None if isinstance(model.network, ZeroShot) else model.stated_task)
    if model.stated_task is None and data.task != "multiclass":
        model.stated_task = data.task
        model.assumptions += (
            f"The model is assumed to be a {TASK_WORDS[data.task]} model, as the labels are. If it "
            "is not, give task.",
        )
    if (model.task == "regression") != (data.task == "regression"):
        raise InputError(
            f"The model is a {TASK_WORDS[model.task]} model, but the labels are for "
            f"{TASK_WORDS[data.task]} models. Give task to the one that is read wrongly: to "
            "load_classifier or classifier_options, or to the data."
        )
    return model, data


def check_data(
    metrics: Mapping[str, Metric],
    data: ImageDataModule,
    has_masks: bool,
    rule: TargetRule,
    has_labels: bool = True,
) -> None:
    """Refuse metrics and targets for which the images lack masks or labels."""
    name, problems = type(data).__name__, []
    if rule == "objects" and data.task != "multiclass":
        problems.append(f"The labels of {name} have no regions of their own. Set targets to label.")
    elif rule == "objects" and not has_masks:
        problems.append(f"{name} has no masks here, so no objects. Set targets to label.")
    if rule == "label" and data.several_objects:
        problems.append(f"An image of {name} has several labels. Set targets to objects.")
    for title, metric in metrics.items():
        needed = arguments(metric)
        if needed.get("masks") and not has_masks:
            problems.append(
                f"{title} needs masks, and these images of {name} have none. Leave it out, use "
                "data with masks or boxes, or score a grid."
            )
        if needed.get("masks") and data.several_objects and rule == "predicted":
            problems.append(
                f"{title} needs the target's own region, and an image of {name} has several. Set "
                "targets to objects."
            )
        if needed.get("labels") and (data.several_objects or not has_labels):
            problems.append(
                f"{title} needs one label for each image, and those of {name} have several. Leave "
                "it out."
            )
    _refuse(problems)


def check_model(
    model: Classifier,
    explainers: Mapping[str, Explainer],
    metrics: Mapping[str, Metric],
    several_targets: bool,
    own_weights: bool = True,
) -> None:
    """Refuse explainers that do not fit the model, and metrics that do not fit an explainer.

    Without ``own_weights`` the model is not trained yet, and only its structure is checked.
    """
    problems = []
    with frozen_eval(model) as ready:
        for name, metric in metrics.items():
            try:
                if isinstance(metric, ImageMetric):
                    metric.check_task(ready.task)
            except InputError as error:
                problems.append(f"{name}: {error}")
        for title, explainer in explainers.items():
            if explainer.contrasts_targets and not several_targets:
                problems.append(
                    f"{title} contrasts an image's targets, and there is one. Use classes=top, or "
                    "explain the objects of a grid or of COCO."
                )
            if not own_weights and isinstance(base_method(explainer), Learned):
                continue
            where = title
            try:
                explainer.require_fit(ready)
                for name, metric in metrics.items():
                    where = f"{name} on {title}"
                    if isinstance(metric, ImageMetric):
                        metric.check(ready, explainer)
            except InputError as error:
                problems.append(f"{where}: {error}")
    _refuse(problems)


def _refuse(problems: list[str]) -> None:
    if len(problems) > _MAX_SHOWN:
        problems[_MAX_SHOWN:] = [f"There are {len(problems) - _MAX_SHOWN} more such problems."]
    if problems:
        raise InputError("\n".join(problems))
