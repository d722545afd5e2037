"""Showing a classifier its images at its own size, and with its own crop."""

from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from lightning_xai.core import Classifier, InputError
from lightning_xai.data import Grid, ImageDataModule
from lightning_xai.methods.loading import explained_classifier
from lightning_xai.models.loading.sources import drop_assumptions

Data = TypeVar("Data", bound=ImageDataModule)


def framed(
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
    data, own, assumed = data.framed_for(model).after(model.history), model.image_size, []
    if own != (data.image_size, data.image_size):
        earlier = model.assumptions
        model = explained_classifier(classifier, data.image_size, options)
        # A size that was only assumed is not known any better for being passed on.
        assumed += [text for text in earlier if text not in model.assumptions]
    if own is None:
        assumed.append(
            f"The model's image size is unknown, so it sees {data.image_size} pixels. If it was "
            "trained on another size, give that as the data's image_size."
        )
    if model.crop_mode == "border" and given.keys() <= {"image_size"}:
        raise InputError(
            "The model was published for padded images, and a dataset can only crop or squash. "
            "Pad your files to squares, or accept another view, and give the data's resize."
        )
    if given.keys() - {"image_size"}:
        drop_assumptions(model, ["crop"])
    model.assumptions = (*model.assumptions, *assumed)
    return model, data
