"""audit.html: the verdict, the findings, the mistakes and a gallery, for a reader without code."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from jinja2 import ChoiceLoader, PackageLoader
from PIL import Image
from scipy.special import expit

from lightning_xai.auditing.images import AuditImages
from lightning_xai.auditing.mistakes import Score, share
from lightning_xai.auditing.predictions import Predictions
from lightning_xai.auditing.verdict import NEXT_STEPS
from lightning_xai.core import DataError
from lightning_xai.core.errors import counted
from lightning_xai.core.files import atomic_write
from lightning_xai.data.channels import is_rgb
from lightning_xai.data.transforms import Box
from lightning_xai.results.escaping import as_jpeg, data_url, html_templates, readable
from lightning_xai.results.gallery import Card, Gallery, Layer
from lightning_xai.version import __version__
from lightning_xai.viz.overlays import as_picture, blank_picture

#: Where ``audit.html`` keeps the pictures that it does not hold.
PICTURES = "audit-pictures"
#: The most images in the gallery. Of more, the mistakes and the flagged ones are kept first.
MOST_CARDS = 20_000

_GALLERY_SIDE, _CROP_SIDE = 384, 200
# A crop is this many times as large as its region, and at least this share of the short side.
_CONTEXT, _LEAST_CROP = 1.7, 0.35
_MATRIX_CLASSES, _MATRIX_OUTSIDERS = 16, 4
_RIGHT, _MISLABELLED = "Right predictions", "Labels that may be wrong"
_WHOLE = (0.0, 0.0, 1.0, 1.0)

_Stored = Mapping[str, Any]
_Maps = Mapping[int, Mapping[str, np.ndarray]]


def write_page(
    path: Path,
    audit: _Stored,
    predictions: Predictions,
    images: AuditImages,
    maps: Callable[[int], _Maps | None],
) -> None:
    """Write an audit's page, holding one image at a time.

    Past the gallery's limit, pictures go into a folder beside it: ``PICTURES`` for audit.html.

    Args:
        path: The page.
        audit: The content of audit.json.
        predictions: Of the audited images.
        images: The same images, for their pixels.
        maps: Given a mistake's row, it returns what ``read_maps`` does.
    """
    gallery = Gallery(path, _GALLERY_SIDE)
    gallery.clear()
    templates = html_templates()
    assert templates.loader is not None
    own = PackageLoader("lightning_xai.auditing", "page_templates")
    templates.loader = ChoiceLoader([templates.loader, own])
    templates.globals.update(
        counted=counted, next_steps=NEXT_STEPS, rate=_rate, version=__version__
    )
    page = _Page(audit, predictions, images, maps)
    with atomic_write(path) as stream:
        for part in templates.get_template("audit.html").generate(
            audit, page=page, gallery=gallery
        ):
            stream.write(readable(part).encode())


class Crop(NamedTuple):
    """A part of an image: its data URL, its width over its height, and the region within it."""

    id: str
    address: str
    ratio: float
    region: Box | None


class Matrix(NamedTuple):
    """The part of a confusion matrix that a page can show.

    Attributes:
        labels: Of the rows.
        columns: Each prediction, and whether it is a class that the data does not have.
        cells: The number of images, by label and column.
        rest: For each label, the images whose prediction has no column.
        sizes: The images of each label.
        confusions: All cells off the diagonal, the fullest first.
    """

    labels: list[str]
    columns: list[tuple[str, bool]]
    cells: Counter[tuple[str, tuple[str, bool]]]
    rest: dict[str, int]
    sizes: Counter[str]
    confusions: list[tuple[str, tuple[str, bool]]]


def confusion_matrix(confusion: Sequence[_Stored]) -> Matrix:
    """Lay out the stored cells. Of many classes, keep those of the commonest confusions."""
    cells = Counter({(c["label"], (c["predicted"], c["outside"])): c["images"] for c in confusion})
    wrong = [(label, said) for (label, said), _ in cells.most_common() if said != (label, False)]
    involved = [
        name for label, (said, out) in wrong for name in ([label] if out else [label, said])
    ]
    labels = list(dict.fromkeys([label for label, _ in cells] + involved))
    if len(labels) > _MATRIX_CLASSES:
        labels = list(dict.fromkeys(involved))[:_MATRIX_CLASSES]
    outsiders = dict.fromkeys(said for label, said in wrong if said[1] and label in labels)
    columns = [(label, False) for label in labels] + list(outsiders)[:_MATRIX_OUTSIDERS]
    rest, sizes = dict.fromkeys(labels, 0), Counter[str]()
    for (label, said), count in cells.items():
        sizes[label] += count
        if label in rest and said not in columns:
            rest[label] += count
    return Matrix(labels, columns, cells, rest, sizes, wrong)


def _rate(switched: float, images: int) -> Score:
    """Give a share of independent images its interval."""
    return share(np.arange(images) < round(switched * images), np.arange(images))


class _Page:
    """What the template needs besides audit.json. Pictures are read only as it asks for them.

    Attributes:
        flagged: Findings, each with its ``number`` in audit.json.
        confirmed: The others that the model relies on.
        unused: Marks in the data that it is not shown to use.
        concepts: The names of all those in the gallery's filter, by their numbers.
        rows: The gallery's images, mistakes first.
    """

    def __init__(
        self,
        audit: _Stored,
        predictions: Predictions,
        images: AuditImages,
        maps: Callable[[int], _Maps | None],
    ) -> None:
        self.predictions, self._images, self._maps = predictions, images, maps
        self._methods = audit["maps"]["methods"]
        self._mistakes = {one["row"]: one for one in audit["performance"]["mistakes"]}
        self._rows = {image: row for row, image in enumerate(predictions.ids)}
        self.wrong_tag = "Largest errors" if predictions.task == "regression" else "Mistakes"
        self.right_tag, self.mislabelled_tag = _RIGHT, _MISLABELLED
        self.matrix = confusion_matrix(audit["performance"]["confusion"])

        findings = [{**one, "number": at} for at, one in enumerate(audit["findings"], 1)]
        self.flagged = [one for one in findings if one["flagged"]]
        self.confirmed = [one for one in findings if one["confirmed"] and not one["flagged"]]
        self.unused = [one for one in findings if not one["confirmed"] and one["kind"] == "mark"]
        self.concepts: dict[int, str] = {}
        self._regions: dict[str, dict[int, Box]] = defaultdict(dict)
        for one in (*self.flagged, *self.confirmed, *self.unused):
            if one["regions"]:
                flag = "Flagged: " if one["flagged"] else ""
                self.concepts[one["number"]] = f"{flag}{one['class']}. {one['title']}"
            for image, box in one["regions"].items():
                self._regions[image][one["number"]] = box
        self.rows = self._chosen_rows()

    def _chosen_rows(self) -> list[int]:
        marked = (self._rows[image] for one in self.flagged for image in one["regions"])
        others = np.random.default_rng(0).permutation(len(self._rows)).tolist()
        kept = set(list(dict.fromkeys([*self._mistakes, *marked, *others]))[:MOST_CARDS])
        return [row for row in self._mistakes if row in kept] + sorted(kept - self._mistakes.keys())

    def crops(self, finding: _Stored, most: int) -> Iterator[Crop]:
        """Yield a finding's best examples. Those of a cue with no place are whole."""
        has_place = finding["kind"] in ("mark", "concept")
        for image in finding["examples"][:most]:
            yield self.crop(image, finding["regions"].get(image) if has_place else None)

    def crop(self, image: str, region: Box | None = None) -> Crop:
        """Cut out a region with some of what is around it, in a square if the picture has room."""
        picture = self._picture(self._rows[image])
        if region is not None:
            size = np.array(picture.size)
            corners = np.reshape(region, (2, 2)) * size
            side = max(_CONTEXT * np.ptp(corners, axis=0).max(), _LEAST_CROP * size.min())
            sides = np.minimum(np.ceil(side), size)
            start = np.clip(corners.mean(0) - sides / 2, 0, size - sides).round()
            picture = picture.crop((*start.tolist(), *(start + sides).tolist()))
            region = tuple(((corners - start) / sides).clip(0, 1).ravel().tolist())
        jpeg = as_jpeg(picture, (_CROP_SIDE, _CROP_SIDE))
        return Crop(image, data_url(jpeg), picture.width / picture.height, region)

    def card(self, row: int) -> Card:
        """Return an image with what the model says of it and, for a mistake, its maps."""
        predictions, mistake = self.predictions, self._mistakes.get(row)
        card = Card(predictions.ids[row], self._picture(row))
        card.regions = self._regions.get(card.name, {})
        self._describe(card, row)
        if mistake is None:
            card.tags = [] if predictions.task == "regression" else [_RIGHT]
            return card
        card.tags = [self.wrong_tag]
        card.alert = "A large error" if predictions.task == "regression" else "A mistake"
        if mistake["may_be_mislabelled"]:
            card.tags, card.alert = [self.wrong_tag, _MISLABELLED], "A mistake, or a wrong label"
        card.box, card.layers = self._images.in_picture(row, _WHOLE), list(self._layers(mistake))
        return card

    def _describe(self, card: Card, row: int) -> None:
        predictions, mistake = self.predictions, self._mistakes.get(row)
        card.labels, card.predicted = (
            [predictions.class_names[at] for at in np.flatnonzero(flags[row])]
            for flags in (predictions.members, predictions.predicted)
        )
        if predictions.task == "regression":
            triples = zip(
                predictions.names, predictions.labels[row], predictions.logits[row], strict=True
            )
            card.rows = [(name, f"{said:,.4g} for {true:,.4g}") for name, true, said in triples]
            return
        if predictions.task == "multilabel":
            # A right answer is as confident as its least certain label.
            card.confidence = float(expit(np.abs(predictions.logits[row]).min()))
        else:
            card.confidence = float(predictions.label_probabilities[row])
            card.predicted = [mistake["predicted"]] if mistake else card.labels
        if mistake:
            card.confidence = mistake["confidence"]
        label, said = (", ".join(names) or "none" for names in (card.labels, card.predicted))
        card.rows = [("Label", label), ("Predicted", said)] if mistake else [("Label", label)]
        card.rows = [*card.rows, ("Confidence", f"{card.confidence:.1%}")]

    def _layers(self, mistake: _Stored) -> Iterator[Layer]:
        predictions, outputs = (
            self.predictions,
            (mistake["predicted_output"], mistake["true_output"]),
        )
        said, true = mistake["predicted"], mistake["label"]
        if predictions.task != "multiclass":
            said, true = ("" if at is None else predictions.output_names[at] for at in outputs)
        captions = {
            "predicted": f"Predicted: {said}",
            "true": f"True: {true}",
            "contrast": f"Why {said} and not {true}",
        }
        for at, kinds in (self._maps(mistake["row"]) or {}).items():
            method, is_for_any_class = self._methods[at], len(kinds) == 1 and None not in outputs
            for kind, values in kinds.items():
                caption = "The same for every class" if is_for_any_class else captions[kind]
                signed = method["contrast_signed" if kind == "contrast" else "signed"]
                yield Layer(method["title"], caption, values, signed, bool(method["caveat"]))

    def _picture(self, row: int) -> Image.Image:
        try:
            pixels = self._images.source(row)
        except DataError:  # It has changed since it was predicted.
            return blank_picture((_CROP_SIDE, _CROP_SIDE), "cannot be read")
        if is_rgb(pixels):
            return Image.fromarray(pixels)
        scale = 255 if pixels.dtype == np.uint8 else 1
        return as_picture(torch.tensor(pixels).permute(2, 0, 1) / scale)
