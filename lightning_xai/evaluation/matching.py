"""Which saved map belongs to an image, and which part of its picture the model sees."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import torch

from lightning_xai.core.errors import InputError
from lightning_xai.core.seeding import hash_tensors
from lightning_xai.data.images import decode_image
from lightning_xai.data.transforms import Box, EvaluationTransform, Resize
from lightning_xai.evaluation.stored_maps import MapFolder
from lightning_xai.results.migrations import library_of_evaluation
from lightning_xai.results.run import Record

if TYPE_CHECKING:
    from lightning_xai.data import Sample
    from lightning_xai.evaluation.selection import Selection
    from lightning_xai.evaluation.targets import TargetChoice

Size: TypeAlias = tuple[int, int]
Parts: TypeAlias = tuple[str, ...]

# A file is decoded only for its size, so as coarsely as this.
_SMALL_SIDE = 8


class ImageSource(NamedTuple):
    """An image that is to be explained.

    Attributes:
        id: Its name in the results.
        file: If it has one.
        framing: Returns the picture's (H, W), and the part that the model sees. It may be slow. A
            grid has none.
        view: In an evaluation, the ``resize`` and ``crop_fraction`` that give that part.
        targets: For each target that is known without the model, the classes that it may be.
        differs: Given an earlier evaluation's ``data`` settings and its record under this id,
            returns whether that is known to be of other pixels.
    """

    id: str
    file: Path | None
    framing: Callable[[], tuple[Size, Box]] | None
    view: tuple[str, float] | None = None
    targets: Sequence[Collection[int]] = ()
    differs: Callable[[dict[str, Any], Record], bool] | None = None


def image_sources(
    selection: "Selection", choice: "TargetChoice"
) -> tuple[list[ImageSource], list[ImageSource]]:
    """Return the images that an evaluation scores, and the others of their split."""
    # They import Lightning, which explain does without.
    from lightning_xai.data import Grid, OffCentre

    data, dataset = selection.data, selection.dataset
    if isinstance(data, OffCentre):
        raise InputError(
            "These images are moved off centre, and saved maps would not move with them. Name the "
            "method that made the maps, or leave out off_centre."
        )
    view = data.view["resize"], data.view["crop_fraction"]
    transform = EvaluationTransform(data.image_size, *view, library=data.library)

    def framing(sample: "Sample") -> tuple[Size, Box]:
        if isinstance(sample.image, Path):
            size = decode_image(sample.image, _SMALL_SIDE, dataset.scaling, None)[1].shape
        else:
            size = sample.read()[0].shape[:2]
        return size, transform.box(size)

    def targets(sample: "Sample") -> list[tuple[int, ...]]:
        if choice.rule != "label" or choice.data_task == "regression":
            return []
        row = sample.label
        labels = [at for at, one in enumerate(row) if one == 1] if isinstance(row, tuple) else [row]
        return [choice.outputs[label] for label in labels if choice.outputs[label]]

    def differs(image: str, settings: dict[str, Any], record: Record) -> bool:
        if any(settings.get(name) != value for name, value in data.view.items()):
            return False
        if library_of_evaluation({"data": settings}) != data.library:
            return False
        batch = selection.load(image)
        # A record's hash also covers the label and the masks, which may have been changed since.
        parts = [batch.images, torch.from_numpy(record["label"].copy())]
        regions = [part for part in (batch.objects, batch.masks) if part is not None]
        if "layout" in record and not regions:
            return False
        stored = record["inputs"].tobytes()
        return stored not in (hash_tensors(*parts), hash_tensors(*parts, *regions))

    sources = [
        ImageSource(
            one.id,
            one.image if isinstance(one.image, Path) else None,
            None if isinstance(data, Grid) else partial(framing, one),
            view,
            targets(one),
            partial(differs, one.id),
        )
        for one in dataset.samples
    ]
    chosen = selection.positions
    return [sources[at] for at in chosen.values()], [one for one in sources if one.id not in chosen]


def centre_box(size: Size, resize: str, crop_fraction: float) -> Box:
    """Return, to within its rounding, the part of a picture of (H, W) that an evaluation shows.

    Example:
        >>> centre_box((100, 200), "crop", 0.8)
        (0.3, 0.1, 0.7, 0.9)
    """
    return EvaluationTransform(1, cast(Resize, resize), crop_fraction).box(size)


class MapFinder:
    """Finds the names under which a folder holds an image's maps."""

    def __init__(self, contents: MapFolder) -> None:
        self._kind = contents.kind
        #: By the last part of a path: each name, its parts, and the class that it states.
        self._known: dict[str, list[tuple[str, Parts, int | None]]] = defaultdict(list)
        for name in contents.images:
            *folders, last = _parts(name)
            self._known[last].append((name, (*folders, last), None))
            stem, _, index = last.rpartition(".")
            if self._kind == "arrays" and index.isascii() and index.isdigit():
                self._known[stem].append((name, (*folders, stem), int(index)))

    def names(self, source: ImageSource) -> dict[str, int | None]:
        """Return the names that agree best with an image's path, and the class that each states."""
        own = _parts(source.id)
        paths = {own, _parts(str(source.file.absolute())) if source.file else own}
        if self._kind == "arrays" and source.file:
            paths |= {(*path[:-1], _parts(source.file.stem)[-1]) for path in paths}
        scored: dict[tuple[int, bool], dict[str, int | None]] = defaultdict(dict)
        for path in paths:
            for name, parts, target in self._known.get(path[-1], ()):
                shared = _shared_ending(path, parts)
                # An index has the path that was typed, which may start elsewhere. But its class
                # folder must agree, or cat/1.jpg would get the map of dog/1.jpg.
                if shared >= (min(len(own), len(parts)) if self._kind == "explain" else len(parts)):
                    scored[shared, target is None][name] = target
        return scored[max(scored)] if scored else {}


def _parts(path: str) -> Parts:
    """Split a path of any system. What follows the last ``..`` is all that says where it ends."""
    parts = PurePosixPath(unicodedata.normalize("NFC", path).replace("\\", "/")).parts
    start = max((at + 1 for at, part in enumerate(parts) if part in ("..", "/")), default=0)
    return parts[start:] or ("",)


def _shared_ending(first: Parts, second: Parts) -> int:
    pairs = list(zip(reversed(first), reversed(second), strict=False))
    return next((at for at, (one, other) in enumerate(pairs) if one != other), len(pairs))
