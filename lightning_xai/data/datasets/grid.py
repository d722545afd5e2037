"""Grids of images of different classes, in which each class's place is known."""

import copy
import math
from functools import partial
from typing import Any, Literal, Self, cast, get_args

import numpy as np
import pyarrow as pa
import torch

from lightning_xai.core import Classifier, derive_seed
from lightning_xai.core.checks import explaining_size_errors
from lightning_xai.core.errors import DataError, InputError, require_valid
from lightning_xai.core.history import History
from lightning_xai.core.runner import frozen_eval
from lightning_xai.core.source import source_hash
from lightning_xai.core.tasks import TASK_WORDS
from lightning_xai.data.base import ImageDataModule
from lightning_xai.data.cache import CachedTable, cached
from lightning_xai.data.channels import of_one_type
from lightning_xai.data.loading import ImageDataset
from lightning_xai.data.pairing import with_names
from lightning_xai.data.sample import LazyArray, Sample
from lightning_xai.data.splits import Split, mixed_groups
from lightning_xai.data.transforms import Library
from lightning_xai.models.identity import structure_hash, weights_hash

GridRegions = Literal["cells", "masks"]

_CHUNK_SIZE = 16


class Grid(ImageDataModule):
    """Another dataset's evaluation images, tiled row by row, with a different class in each cell.

    Over ImageNet squashed to 112 pixels, this is VAR's Quad-ImageNet ("Hidden in Plain Sight"),
    except that no class repeats in a grid. With ``confidence=0.99`` and cells of 224 pixels, it
    is the grid pointing game of "Towards Better Understanding Attribution Methods".

    No image is used twice, and as few as possible are left over. A grid's id is its members' ids
    joined by ``+``, and its label is that of its first cell. There is no training split.

    Args:
        source: Gives the images as it evaluates them, the classes, the batch size and the workers.
        side: Cells in a row, and in a column.
        regions: Where a class counts as being: its whole cell (``cells``), or the source's mask
            in that cell (``masks``), which leaves out images that have none.
        count: Use at most this many grids of each split. Fewer are the start of more.
        confidence: Use only images that the model classifies correctly, alone, with at least
            this probability. The grids then depend on the model.
        seed: Decides which images share a grid. The training seed does not.

    Example:
        >>> from lightning_xai.data import Synthetic
        >>> batch = Grid(Synthetic(test_size=16, image_size=32)).preview(3, "test")
        >>> batch.images.shape, batch.masks.shape
        (torch.Size([3, 3, 64, 64]), torch.Size([3, 4, 64, 64]))
    """

    splits = ("val", "test")
    several_objects = True

    def __init__(
        self,
        source: ImageDataModule,
        side: int = 2,
        regions: GridRegions = "cells",
        count: int | None = None,
        confidence: float | None = None,
        seed: int = 42,
    ) -> None:
        require_valid(
            ("The grid's side", side, side >= 2, "2 or more"),
            ("The grid's regions", regions, regions in get_args(GridRegions), "'cells' or 'masks'"),
            ("The grid's count", count, count is None or count > 0, "a number above 0, or null"),
            ("The grid's confidence", confidence, 0 <= (confidence or 0) <= 1, "0 to 1, or null"),
        )
        if source.several_objects:
            raise InputError(
                f"A cell of a grid holds one class, and {type(source).__name__}'s images hold "
                "several. Evaluate on it without a grid."
            )
        if source.task != "multiclass":
            raise InputError(
                f"A cell of a grid holds one class, and the labels of {type(source).__name__} are "
                f"for a {TASK_WORDS[source.task]} model. Evaluate on it without a grid."
            )
        super().__init__(side * source.image_size, source.batch_size, source.num_workers)
        self.source = source
        self.side = side
        self.regions = regions
        self.count = count
        self.confidence = confidence
        self.seed = seed
        self._confident: dict[Split, list[int]] | None = None

    @property
    def class_names(self) -> list[str]:
        """The source's."""
        return self.source.class_names

    @property
    def channels(self) -> int:
        """The source's."""
        return self.source.channels

    def prepare_data(self) -> None:
        """Find or download the source."""
        self.source.prepare_data()

    @property
    def view(self) -> dict[str, Any]:
        """The size of a grid, and the framing of each cell."""
        return self.source.view | {"image_size": self.image_size}

    def framed_for(self, model: Classifier) -> Self:
        """Return grids whose cells are as the model expects an image."""
        return self._over(self.source.framed_for(model))

    def resized_by(self, library: Library) -> Self:
        """Return grids whose cells are resized so."""
        return self._over(self.source.resized_by(library))

    def for_evaluation(self) -> Self:
        """Return grids of the source as it is used only to evaluate."""
        return self._over(self.source.for_evaluation())

    def for_history(self, history: History) -> Self:
        """Return grids of the source as it is after a model's history."""
        return self._over(self.source.for_history(history))

    def follow(self, history: History) -> None:
        """Make the grids of the source's images as a model's history leaves them."""
        source = self.source.for_history(history)
        if source is not self.source:
            if not source.partition().has_same_images(self.source.partition()):
                self._confident = None
            self.source = source
            self._list_anew()

    def _over(self, source: ImageDataModule) -> Self:
        """Return the same kind of grids, made of another form of the source."""
        if source is self.source:
            return self
        framed = copy.copy(self)
        framed.library = source.library
        framed.source, framed._confident, framed._catalogue = source, None, None
        view: dict[str, Any] = {**super().view, "image_size": self.side * source.image_size}
        framed._set_view(**view)
        return framed

    @property
    def runs_model(self) -> bool:
        """Whether the model chooses the images, by ``confidence``."""
        return self.confidence is not None

    def pair_with(self, model: Classifier) -> list[tuple[int, ...]]:
        """Pair the source's classes with the model's outputs, and apply ``confidence``."""
        outputs = self.source.pair_with(with_names(model, self.image_size))
        if self.confidence is not None:
            self._confident = self._confident_images(model, outputs, self.confidence)
            self._list_anew()
        return outputs

    def list_samples(self) -> dict[Split, list[Sample]]:
        """List the grids. Each is tiled when it is read."""
        splits: dict[Split, list[Sample]] = {"train": []}
        for split in self.splits:
            view, usable = self._view(split), self._usable(split)
            groups = mixed_groups([view.samples[at] for at in usable], self.side**2, self.seed)
            splits[split] = [
                self._sample(view, [usable[at] for at in members])
                for members in groups[: self.count]
            ]
            self.missing[split] = self.source.missing[split]
        return splits

    def dataset(self, split: Split) -> ImageDataset:
        """Return the grids of the ``val`` or ``test`` split."""
        if split in self.splits:
            self.source._require_known(split)
            if not self._all_datasets()[split]:
                raise DataError(self._why_empty(split))
        return super().dataset(split)

    def describe(self) -> dict[str, Any]:
        """Add, for each split, how many of the source's images are ``unused``."""
        description = super().describe()
        for split in self.splits:
            used = description[split]["images"] * self.side**2
            description[split]["unused"] = len(self._view(split)) - used
        source = self.source.describe()
        contents = derive_seed(description["contents"], source["contents"], self.regions)
        inherited = {
            name: source[name] for name in ("overlap", "bit_depth", "window") if name in source
        }
        return description | inherited | {"contents": f"{contents:016x}"}

    def last_modified(self) -> float | None:
        """Return the source's."""
        return self.source.last_modified()

    def _variant(self) -> str:
        return self.regions + (self.source._variant() if self.regions == "masks" else "")

    def _view(self, split: Split) -> ImageDataset:
        # Not source.dataset, which refuses an empty validation split that nobody asked for.
        return self.source._all_datasets()[split].uncached()

    def _candidates(self, split: Split) -> list[int]:
        samples = enumerate(self._view(split).samples)
        return [at for at, one in samples if self.regions == "cells" or one.mask is not None]

    def _confident_images(
        self, model: Classifier, outputs: list[tuple[int, ...]], confidence: float
    ) -> dict[Split, list[int]]:
        """Let one process pass the images through the model, so that all make the same grids."""

        def build(_: CachedTable | None) -> CachedTable:
            kept = [self._confident_in(split, model, outputs, confidence) for split in self.splits]
            return CachedTable(pa.table({"kept": pa.array(kept, pa.list_(pa.int64()))}), {})

        network = weights_hash(model), structure_hash(model), str(model.dtype)
        inputs = self.source.view, model.mean.flatten().tolist(), model.std.flatten().tolist()
        order = [[one.id for one in self._view(split).samples] for split in self.splits]
        images = self.source.describe(), source_hash(type(self.source)), order, self.regions
        key = "confidence", self.library, confidence, outputs, network, inputs, images
        kept = cached(key, build, lambda _: True).table["kept"].to_pylist()
        return dict(zip(self.splits, kept, strict=True))

    def _confident_in(
        self, split: Split, model: Classifier, outputs: list[tuple[int, ...]], confidence: float
    ) -> list[int]:
        view, candidates, kept = self._view(split), self._candidates(split), []
        with frozen_eval(model) as ready, torch.no_grad():
            for start in range(0, len(candidates), _CHUNK_SIZE):
                chunk = candidates[start : start + _CHUNK_SIZE]
                batch = view.batch(chunk)
                images = batch.images.to(ready.device, ready.dtype)
                with explaining_size_errors(ready, images):
                    chances, predictions = ready.predictions(ready(images)).max(1)
                rows = zip(chunk, batch.labels, predictions.tolist(), chances.tolist(), strict=True)
                kept += [
                    at
                    for at, label, prediction, chance in rows
                    if prediction in outputs[label] and chance >= confidence
                ]
        return kept

    def _usable(self, split: Split) -> list[int]:
        if self.confidence is None:
            return self._candidates(split)
        if self._confident is None:
            raise InputError(
                "A grid with a confidence depends on the model. Call pair_with(model) first."
            )
        return self._confident[split]

    def _sample(self, view: ImageDataset, positions: list[int]) -> Sample:
        members = [view.samples[at] for at in positions]
        tiles = LazyArray(partial(_tile, view, positions, self.regions), positions)
        labels = tuple(cast(int, member.label) for member in members)
        return Sample("+".join(member.id for member in members), labels[0], tiles, tiles, labels)

    def _why_empty(self, split: Split) -> str:
        view, usable, cells = self._view(split), self._usable(split), self.side**2
        where = f"{type(self.source).__name__}'s {split} split"
        if self.regions == "masks" and not view.mask_count:
            return f"{where} has no masks. Set the grid's regions to cells, or use data with masks."
        kept, remedies = f"{len(usable)} images", ["add images or classes"]
        if self.regions == "masks":
            kept += " with masks"
        if self.confidence is not None:
            kept += f" that the model gets right with a probability of {self.confidence} or more"
            remedies.insert(0, "lower the grid's confidence")
        if len(view) == self.source.limit:
            remedies.insert(0, "raise the data's limit")
        if self.side > 2:
            remedies.insert(0, "lower the grid's side")
        classes = len({view.samples[at].label for at in usable})
        return (
            f"A {self.side}×{self.side} grid needs {cells} different classes, and {where} has "
            f"{classes}, in {kept}. {', or '.join(remedies).capitalize()}."
        )


def _tile(view: ImageDataset, positions: list[int], regions: GridRegions) -> tuple[np.ndarray, ...]:
    """Return the image of one grid, and its masks, with a layer for each cell."""
    items, size, cells = [view[at] for at in positions], view.transform.size, len(positions)
    layers = np.zeros((cells, size, size, cells), np.uint8)
    for cell, item in enumerate(items):
        layers[cell, ..., cell] = np.asarray(item.mask if regions == "masks" else 1)
    side = math.isqrt(cells)
    return tuple(
        np.vstack([np.hstack(parts[at : at + side]) for at in range(0, cells, side)])
        for parts in (of_one_type([item.image for item in items]), list(layers))
    )
